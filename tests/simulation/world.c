#include "tests/simulation/world.h"

#include <inttypes.h>
#include <sanitizer/common_interface_defs.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>
#include <xxhash.h>

/* They are there only under AddressSanitizer, which must be told of each change of stack. */
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

enum {
    MOST_PROCESSES = 160,
    MOST_FIBERS = 512,
    STACK_BYTES = 512 << 10,
    GUARD_BYTES = 64 << 10,
    MOST_WAITS = 1000000 /* in one seed; a hundred times the usual */
};

struct fiber {
    ucontext_t context;
    const void *stack;
    size_t stack_size;
    char message[ERROR_MESSAGE_SIZE]; /* the library's only thread-local variable */

    struct process *owner; /* `nobody` while the fiber is free */
    void *(*run)(void *);
    void *arg;
    bool ended, detached;
    const void *channel;
    int64_t wakes_at;
};

static struct {
    uint64_t seed, random, hash, waits;
    bool prints_trace;
    int64_t now;
    struct process processes[MOST_PROCESSES];
    size_t process_count;
    struct fiber *unfinished[MOST_FIBERS];
    size_t unfinished_count;
} world;

static struct process nobody = {.name = "world"};
static struct fiber fibers[MOST_FIBERS], outside = {.owner = &nobody}, *running = &outside;

void world_begin(uint64_t seed, bool prints_trace)
{
    memset(&world, 0, sizeof world);
    world.seed = seed;
    world.random = XXH3_64bits(&seed, sizeof seed);
    world.prints_trace = prints_trace;
}

uint64_t world_hash(void)
{
    return world.hash;
}

void world_trace(const char *what, const char *detail, uint64_t value)
{
    uint64_t facts[] = {world.hash, (uint64_t)world.now, value, XXH3_64bits(what, strlen(what))};
    world.hash = XXH3_64bits_withSeed(detail, strlen(detail), XXH3_64bits(facts, sizeof facts));
    if (world.prints_trace)
        printf("%11.6f %-14s %s %s %" PRIu64 "\n", (double)world.now / SECOND, running->owner->name,
               what, detail, value);
}

void violation(const char *format, ...)
{
    printf("seed %" PRIu64 " fails at %.6f s, in %s: ", world.seed, (double)world.now / SECOND,
           running->owner->name);
    va_list args;
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    printf("\n");
    fflush(stdout);
    _exit(1);
}

uint64_t random_below(uint64_t bound)
{
    world.random++;
    return XXH3_64bits(&world.random, sizeof world.random) % bound;
}

bool one_in(uint64_t odds)
{
    return odds != 0 && random_below(odds) == 0;
}

struct process *process_new(const char *role)
{
    require(world.process_count < MOST_PROCESSES, "there are too many processes");
    struct process *process = &world.processes[world.process_count++];
    snprintf(process->name, sizeof process->name, "%s-%zu", role, world.process_count);
    process->steady_offset = (int64_t)random_below(1000 * HOUR);
    return process;
}

struct process *process_self(void)
{
    return running->owner;
}

int64_t world_now(void)
{
    return world.now;
}

/* The fiber that is due first, having moved the time on to then. */
static struct fiber *next_fiber(void)
{
    if (world.unfinished_count == 0)
        return &outside;
    struct fiber *first = world.unfinished[0];
    int64_t due = NEVER;
    for (size_t i = 0; i < world.unfinished_count; i++) {
        struct fiber *fiber = world.unfinished[i];
        int64_t at = (int64_t)max_u64(fiber->wakes_at, fiber->owner->stopped_until);
        if (at < due) {
            due = at;
            first = fiber;
        }
    }
    require(due != NEVER, "%s hangs: every thread is waiting for another", first->owner->name);
    require(++world.waits < MOST_WAITS, "%s hangs: it polls for ever", first->owner->name);
    world.now = (int64_t)max_u64(world.now, due);
    return first;
}

static void arrive(void *fake_stack)
{
    const void *stack = NULL;
    size_t size = 0;
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, &stack, &size);
    if (!outside.stack) { /* the very first switch is from there */
        outside.stack = stack;
        outside.stack_size = size;
    }
}

static void switch_to_next(void)
{
    struct fiber *from = running, *to = next_fiber();
    if (to == from)
        return;
    char *message = (char *)ckpt_error_message();
    memcpy(from->message, message, strlen(message) + 1);
    memcpy(message, to->message, strlen(to->message) + 1);
    running = to;
    void *fake_stack = NULL;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_size);
    swapcontext(&from->context, &to->context);
    arrive(fake_stack);
}

void world_run(void)
{
    switch_to_next();
    for (const struct fiber *fiber = fibers; fiber < fibers + MOST_FIBERS && fiber->stack; fiber++)
        require(fiber->owner == &nobody, "a thread of %s was never joined", fiber->owner->name);
}

/* A fiber serves one thread after another. */
static void serve(void)
{
    arrive(NULL);
    for (struct fiber *fiber = running;; switch_to_next()) {
        fiber->run(fiber->arg);
        size_t at = 0;
        while (world.unfinished[at] != fiber)
            at++;
        world.unfinished[at] = world.unfinished[--world.unfinished_count];
        fiber->ended = true;
        world_wake(fiber);
        if (fiber->detached)
            fiber->owner = &nobody;
    }
}

static void give_stack(struct fiber *fiber)
{
    char *memory = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED && mprotect(memory, GUARD_BYTES, PROT_NONE) == 0,
            "there is no memory for a stack");
    fiber->stack = memory + GUARD_BYTES;
    fiber->stack_size = STACK_BYTES;
    getcontext(&fiber->context);
    fiber->context.uc_stack = (stack_t){.ss_sp = memory + GUARD_BYTES, .ss_size = STACK_BYTES};
    makecontext(&fiber->context, serve, 0);
    fiber->context.uc_stack = (stack_t){0}; /* or the sanitizer wipes its shadow at each switch */
}

/* Threads that become ready together run in any order. */
static int64_t soon(void)
{
    return world.now + (int64_t)random_below(50);
}

struct fiber *fiber_start(struct process *owner, void *(*run)(void *), void *arg)
{
    struct fiber *fiber = fibers;
    while (fiber->stack && fiber->owner != &nobody)
        require(++fiber < fibers + MOST_FIBERS, "there are too many threads");
    if (!fiber->stack)
        give_stack(fiber);
    fiber->owner = owner;
    fiber->run = run;
    fiber->arg = arg;
    fiber->ended = fiber->detached = false;
    fiber->message[0] = '\0';
    fiber->wakes_at = soon();
    return world.unfinished[world.unfinished_count++] = fiber;
}

void fiber_join(struct fiber *thread)
{
    while (!thread->ended)
        world_wait(thread, NEVER);
    thread->owner = &nobody;
}

void fiber_detach(struct fiber *thread)
{
    thread->detached = true;
    if (thread->ended)
        thread->owner = &nobody;
}

bool world_wait(const void *channel, int64_t deadline)
{
    running->channel = channel;
    running->wakes_at = (int64_t)max_u64(deadline < 0 ? 0 : deadline, world.now);
    switch_to_next();
    bool woken = !running->channel;
    running->channel = NULL;
    return woken;
}

void world_sleep(int64_t duration)
{
    world_wait(NULL, world.now + duration);
}

void world_wake(const void *channel)
{
    for (size_t i = 0; i < world.unfinished_count; i++) {
        struct fiber *fiber = world.unfinished[i];
        if (fiber->channel == channel) {
            fiber->channel = NULL;
            fiber->wakes_at = soon();
        }
    }
}
