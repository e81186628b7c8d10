/* The communicator polls counters in shared memory, so it serves threads and processes alike. */
#include "tests/support/ranks.h"

#include "base/system.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MOST_RANKS = 16,
    MOST_BYTES = 8192,
    PATIENCE_MS = 120000,
    PIPE_BYTES = 256 << 10
};

/* A message's size, then its bytes, on their way from one rank to another. */
struct channel {
    _Atomic uint64_t written, taken;
    uint8_t bytes[PIPE_BYTES];
};

struct member {
    ckpt_comm comm;
    struct world *all;
    atomic_uint round;
    atomic_bool gone;
    /* Nobody gets two rounds ahead, so two slots are enough. */
    size_t sizes[2];
    uint8_t slots[2][MOST_BYTES];
    struct channel to[MOST_RANKS];
};

struct world {
    rank_fn body;
    void *arg;
    struct member members[MOST_RANKS];
};

static int all_gather(void *arg, const void *send, void *receive, size_t size)
{
    struct member *member = arg;
    unsigned round = member->round + 1, slot = round % 2;
    if (size > MOST_BYTES)
        abort();
    memcpy(member->slots[slot], send, size);
    member->sizes[slot] = size;
    member->round = round;
    int64_t deadline = clock_steady_ms() + PATIENCE_MS;
    for (uint32_t rank = 0; rank < member->comm.world_size; rank++) {
        struct member *other = &member->all->members[rank];
        for (bool gone = false; other->round < round; gone = other->gone, usleep(100))
            if (gone || clock_steady_ms() > deadline)
                return ckpt_error_set(CKPT_ETIMEDOUT, "rank %" PRIu32 " is gone", rank);
        if (other->sizes[slot] != size)
            abort(); /* the ranks are in different collectives */
        memcpy((uint8_t *)receive + rank * size, other->slots[slot], size);
    }
    return CKPT_OK;
}

/* Moves what it can of `size` bytes, and returns how many. */
static size_t pump(struct channel *line, bool sends, uint8_t *bytes, size_t size)
{
    _Atomic uint64_t *own = sends ? &line->written : &line->taken;
    uint64_t held = line->written - line->taken, at = *own % PIPE_BYTES;
    size = min_u64(min_u64(size, sends ? PIPE_BYTES - held : held), PIPE_BYTES - at);
    memcpy(sends ? line->bytes + at : bytes, sends ? bytes : line->bytes + at, size);
    *own += size;
    return size;
}

struct transfer {
    size_t header, done; /* `done` counts the header too */
};

static bool advance(struct member *member, const ckpt_message *message, struct transfer *transfer)
{
    struct member *peer = &member->all->members[message->peer];
    struct channel *line =
        message->sends ? &member->to[message->peer] : &peer->to[member->comm.rank];
    size_t before = transfer->done, header = sizeof transfer->header;
    if (transfer->done < header)
        transfer->done += pump(line, message->sends, (uint8_t *)&transfer->header + transfer->done,
                               header - transfer->done);
    else
        transfer->done +=
            pump(line, message->sends, (uint8_t *)message->data + transfer->done - header,
                 message->size + header - transfer->done);
    if (transfer->done >= header && transfer->header != message->size)
        abort(); /* the two ranks disagree on the message */
    return transfer->done > before;
}

static int exchange(void *arg, const ckpt_message *messages, size_t count)
{
    struct member *member = arg;
    struct transfer *states = fixture_alloc(count * sizeof *states);
    for (size_t i = 0; i < count; i++)
        states[i].header = messages[i].size;
    for (int64_t heard_ms = clock_steady_ms();;) {
        bool waits[2][MOST_RANKS] = {0}, moved = false, pending = false;
        int64_t lost = -1;
        for (size_t i = 0; i < count; i++) {
            const ckpt_message *message = &messages[i];
            if (states[i].done == sizeof(size_t) + message->size ||
                waits[message->sends][message->peer])
                continue;
            pending = waits[message->sends][message->peer] = true;
            if (member->all->members[message->peer].gone ||
                clock_steady_ms() > heard_ms + PATIENCE_MS)
                lost = message->peer;
            moved |= advance(member, message, &states[i]);
        }
        if (!pending)
            return CKPT_OK;
        if (!moved && lost >= 0)
            return ckpt_error_set(CKPT_ETIMEDOUT, "rank %" PRId64 " is gone", lost);
        if (moved)
            heard_ms = clock_steady_ms();
        else
            usleep(100);
    }
}

static struct world *new_world(uint32_t size, rank_fn body, void *arg)
{
    /* The ranks must inherit the folder and the backend, and not each make their own. */
    faults_address(scratch_path(""));
    struct world *all =
        mmap(NULL, sizeof *all, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED || size > MOST_RANKS)
        abort();
    all->body = body;
    all->arg = arg;
    for (uint32_t rank = 0; rank < size; rank++) {
        struct member *member = &all->members[rank];
        member->comm = (ckpt_comm){.struct_size = sizeof(ckpt_comm),
                                   .rank = rank,
                                   .world_size = size,
                                   .all_gather = all_gather,
                                   .arg = member,
                                   .exchange = exchange};
        member->all = all;
    }
    return all;
}

static void *run_member(void *arg)
{
    struct member *member = arg;
    member->all->body(&member->comm, member->all->arg);
    member->gone = true;
    return NULL;
}

void ranks_as_threads(uint32_t world_size, rank_fn body, void *arg)
{
    struct world *all = new_world(world_size, body, arg);
    pthread_t threads[MOST_RANKS] = {0};
    for (uint32_t rank = 1; rank < world_size; rank++)
        cr_assert_eq(pthread_create(&threads[rank], NULL, run_member, &all->members[rank]), 0);
    run_member(&all->members[0]);
    for (uint32_t rank = 1; rank < world_size; rank++)
        pthread_join(threads[rank], NULL);
    munmap(all, sizeof *all);
}

unsigned ranks_as_processes(uint32_t world_size, rank_fn body, void *arg)
{
#ifdef __SANITIZE_THREAD__
    cr_skip_test("ThreadSanitizer cannot follow a fork from a process with threads");
#endif
    struct world *all = new_world(world_size, body, arg);
    pid_t children[MOST_RANKS] = {0};
    for (uint32_t rank = 0; rank < world_size; rank++) {
        children[rank] = fork();
        cr_assert(children[rank] >= 0);
        if (children[rank] == 0) {
            signal(SIGALRM, SIG_DFL);
            alarm(PATIENCE_MS / 1000);
            run_member(&all->members[rank]);
            _exit(0);
        }
    }
    unsigned killed = 0, failed = 0;
    for (uint32_t left = world_size, rank = 0; left > 0; rank = (rank + 1) % world_size) {
        int status = 0;
        if (children[rank] == 0 || waitpid(children[rank], &status, WNOHANG) == 0) {
            usleep(1000);
            continue;
        }
        bool was_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        killed += was_killed;
        failed += !was_killed && !(status == 0 && all->members[rank].gone);
        all->members[rank].gone = true;
        children[rank] = 0;
        left--;
    }
    munmap(all, sizeof *all);
    cr_assert_eq(failed, 0, "%u of %" PRIu32 " processes failed", failed, world_size);
    return killed;
}

ckpt_run *ranks_run(const ckpt_comm *comm, int64_t timeout_ms)
{
    ckpt_store *store = fixture_store_with("store", (ckpt_store_options){.timeout_ms = timeout_ms});
    ckpt_run *run = fixture_run_with(store, "run", (ckpt_run_options){.comm = comm});
    ckpt_store_close(store);
    return run;
}

ckpt_piece ranks_shard(const ckpt_comm *comm, ckpt_piece whole)
{
    ckpt_piece shard = whole;
    shard.flags |= CKPT_PIECE_FLAT;
    shard.first = whole.shape[0] * comm->rank / comm->world_size;
    shard.count = whole.shape[0] * (comm->rank + 1) / comm->world_size - shard.first;
    shard.data = (uint8_t *)whole.data + shard.first;
    shard.size = (uint64_t)shard.count;
    return shard;
}
