/* The fault:// backend. It uses the public backend API alone, as an application's wrapper would. */
#include "tests/support/faults.h"

#include "tests/support/scratch.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SCHEME "fault"

enum {
    MOST_FAULTS = 32,
    POLL_US = 1000,
    LONGEST_AWAIT_US = 30000000
};

/* An operation that began, or the bytes that one moved. */
struct tally {
    struct tally *next;
    unsigned op;
    uint64_t count, bytes;
    char key[];
};

static ckpt_backend_ops real = CKPT_STRUCT_INIT(ckpt_backend_ops);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
static unsigned hung, releases;
static struct plan {
    struct fault faults[MOST_FAULTS];
    unsigned matches[MOST_FAULTS];
    unsigned count, struck;
    fault_hook hook;
    void *hook_arg;
    bool fakes_space;
    uint64_t free_space;
    struct tally *tallies;
} plan;

static unsigned read_locked(const unsigned *value)
{
    pthread_mutex_lock(&lock);
    unsigned copy = *value;
    pthread_mutex_unlock(&lock);
    return copy;
}

static bool matches(unsigned ops, const char *part, unsigned op, const char *key)
{
    return (!ops || (ops & op)) && (!part || strstr(key, part));
}

static void record(const struct fault_event *event)
{
    size_t size = strlen(event->key) + 1;
    struct tally *item = malloc(sizeof *item + size);
    if (!item)
        abort();
    *item = (struct tally){.next = plan.tallies, .op = event->op, .count = !event->after};
    item->bytes = event->after && event->status == CKPT_OK ? event->bytes : 0;
    memcpy(item->key, event->key, size);
    plan.tallies = item;
}

/* The first fault that is due, or one that does nothing. */
static struct fault choose(const struct fault_event *event)
{
    struct fault chosen = {0};
    bool found = false;
    for (unsigned i = 0; i < plan.count && event->status == CKPT_OK; i++) {
        const struct fault *rule = &plan.faults[i];
        if (rule->after != event->after || !matches(rule->ops, rule->key, event->op, event->key))
            continue;
        unsigned seen = plan.matches[i]++;
        if (!found && seen >= rule->skip && (!rule->times || seen - rule->skip < rule->times)) {
            chosen = *rule;
            found = true;
        }
    }
    plan.struck += found;
    return chosen;
}

/* Called and returns with the lock held. */
static int hang(const ckpt_call *call)
{
    int rc = CKPT_OK;
    hung++;
    for (unsigned before = releases; rc == CKPT_OK && releases == before;) {
        pthread_mutex_unlock(&lock);
        usleep(POLL_US);
        rc = ckpt_call_check(call);
        pthread_mutex_lock(&lock);
    }
    hung--;
    return rc;
}

/* The hook may use the library, so the real operation's message is put back after it. */
static int call_hook(fault_hook hook, void *arg, const struct fault_event *event)
{
    char message[1024];
    snprintf(message, sizeof message, "%s", ckpt_error_message());
    int rc = hook(arg, event);
    ckpt_error_set(event->status, "%s", message);
    return rc;
}

static int intercept(const struct fault_event *event)
{
    pthread_mutex_lock(&lock);
    record(event);
    struct fault rule = choose(event);
    int rc = rule.hang ? hang(event->call) : CKPT_OK;
    fault_hook hook = plan.hook;
    void *arg = plan.hook_arg;
    pthread_mutex_unlock(&lock);
    if (rc != CKPT_OK)
        return rc;
    rc = rule.status == CKPT_OK && hook ? call_hook(hook, arg, event) : rule.status;
    if (rc == CKPT_OK)
        return event->status;
    return ckpt_error_set(rc, "%s: injected fault (%s)", event->key, ckpt_status_name(rc));
}

static int finish(struct fault_event *event, int status)
{
    event->after = true;
    event->status = status;
    return intercept(event);
}

/* Runs `operation` between the two interceptions, unless the first one fails. */
#define AROUND(event, operation) \
    (((event)->status = intercept(event)) != CKPT_OK ? (event)->status : finish(event, operation))

static int fault_open(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                      const ckpt_call *call)
{
    return real.open(self, traits, address + strlen(SCHEME "://"), arg, call);
}

static int fault_put(void *self, const char *key, const ckpt_bytes *parts, size_t count,
                     unsigned flags, const ckpt_call *call)
{
    struct fault_event event = {.op = FAULT_PUT, .key = key, .flags = flags, .call = call};
    for (size_t i = 0; i < count; i++)
        event.bytes += parts[i].size;
    return AROUND(&event, real.put(self, key, parts, count, flags, call));
}

static int fault_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                     size_t *got, const ckpt_call *call)
{
    struct fault_event event = {.op = FAULT_GET, .key = key, .bytes = size, .call = call};
    int rc = intercept(&event);
    if (rc != CKPT_OK)
        return rc;
    rc = real.get(self, key, offset, bytes, size, got, call);
    event.bytes = rc == CKPT_OK ? *got : 0;
    return finish(&event, rc);
}

static int fault_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    struct fault_event event = {.op = FAULT_STAT, .key = key, .call = call};
    return AROUND(&event, real.stat(self, key, size, call));
}

static int fault_list(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                      void *arg, const ckpt_call *call)
{
    struct fault_event event = {.op = FAULT_LIST, .key = prefix, .call = call};
    return AROUND(&event, real.list(self, prefix, after, found, arg, call));
}

static int fault_remove(void *self, const char *const *keys, size_t count, const ckpt_call *call)
{
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < count; i++) {
        struct fault_event event = {.op = FAULT_REMOVE, .key = keys[i], .call = call};
        rc = AROUND(&event, real.remove(self, &keys[i], 1, call));
    }
    return rc;
}

static int fault_sync(void *self, const char *key, const ckpt_call *call)
{
    struct fault_event event = {.op = FAULT_SYNC, .key = key, .call = call};
    return AROUND(&event, real.sync(self, key, call));
}

static int fault_free_space(void *self, uint64_t *bytes, const ckpt_call *call)
{
    struct fault_event event = {.op = FAULT_FREE_SPACE, .key = "", .call = call};
    int rc = AROUND(&event, real.free_space(self, bytes, call));
    pthread_mutex_lock(&lock);
    if (plan.fakes_space)
        *bytes = plan.free_space;
    pthread_mutex_unlock(&lock);
    return rc;
}

static int fault_clear_debris(void *self, const char *prefix, int64_t age_ms, const ckpt_call *call)
{
    struct fault_event event = {.op = FAULT_CLEAR_DEBRIS, .key = prefix, .call = call};
    return AROUND(&event, real.clear_debris(self, prefix, age_ms, call));
}

static void register_backend(void)
{
    void *arg = NULL;
    expect_ok(ckpt_backend_find(&real, &arg, "file"));
    ckpt_backend_ops ops = {
        .struct_size = sizeof ops,
        .open = fault_open,
        .close = real.close,
        .put = fault_put,
        .get = fault_get,
        .stat = fault_stat,
        .list = fault_list,
        .remove = fault_remove,
        .sync = fault_sync,
        .free_space = fault_free_space,
        .clear_debris = fault_clear_debris,
    };
    expect_ok(ckpt_backend_register(SCHEME, &ops, arg));
}

const char *faults_address(const char *path)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_backend);
    return scratch_format(SCHEME "://%s", path);
}

void faults_add(struct fault rule)
{
    if (rule.key)
        rule.key = scratch_format("%s", rule.key);
    pthread_mutex_lock(&lock);
    bool fits = plan.count < MOST_FAULTS;
    if (fits)
        plan.faults[plan.count++] = rule;
    pthread_mutex_unlock(&lock);
    cr_assert(fits, "more than %d faults at once", MOST_FAULTS);
}

unsigned faults_struck(void)
{
    return read_locked(&plan.struck);
}

void faults_await_hung(unsigned count)
{
    for (int waited = 0; read_locked(&hung) < count; waited += POLL_US) {
        if (waited > LONGEST_AWAIT_US)
            cr_assert_fail("%u operations hang, not %u", read_locked(&hung), count);
        usleep(POLL_US);
    }
}

void faults_release(void)
{
    pthread_mutex_lock(&lock);
    releases++;
    for (unsigned i = 0; i < plan.count; i++)
        plan.faults[i].hang = false;
    pthread_mutex_unlock(&lock);
}

void faults_set_hook(fault_hook hook, void *arg)
{
    pthread_mutex_lock(&lock);
    plan.hook = hook;
    plan.hook_arg = arg;
    pthread_mutex_unlock(&lock);
}

void faults_set_free_space(uint64_t bytes)
{
    pthread_mutex_lock(&lock);
    plan.fakes_space = true;
    plan.free_space = bytes;
    pthread_mutex_unlock(&lock);
}

static uint64_t total(unsigned ops, const char *key, bool of_bytes)
{
    uint64_t sum = 0;
    pthread_mutex_lock(&lock);
    for (const struct tally *item = plan.tallies; item; item = item->next)
        if (matches(ops, key, item->op, item->key))
            sum += of_bytes ? item->bytes : item->count;
    pthread_mutex_unlock(&lock);
    return sum;
}

uint64_t faults_count(unsigned ops, const char *key)
{
    return total(ops, key, false);
}

uint64_t faults_bytes(unsigned ops, const char *key)
{
    return total(ops, key, true);
}

void faults_reset(void)
{
    pthread_mutex_lock(&lock);
    releases++;
    while (plan.tallies) {
        struct tally *next = plan.tallies->next;
        free(plan.tallies);
        plan.tallies = next;
    }
    plan = (struct plan){0};
    pthread_mutex_unlock(&lock);
}
