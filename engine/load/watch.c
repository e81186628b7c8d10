/* Following a run from another process, as an evaluator does. A watch only reads the log, so the
 * training job never learns of it. The leader waits on a thread, so a caller's timeout holds even
 * while storage is slow. */
#include "engine/load/internal.h"
#include "engine/load/restore.h"
#include "engine/store/op.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    FIRST_POLL_MS = 20,
    DEFAULT_POLL_MS = 2000
};

struct ckpt_watch {
    ckpt_run *run;
    struct arena arena;
    ckpt_watch_options options;
    int64_t last_step;
    const char *last_tag;
    ckpt_op *waiting;

    /* The leader's. They belong to `waiting` while there is one. */
    struct map done;       /* ids that were given, or removed before they could be */
    struct map unloadable; /* by save, since a repair gives the same id a new one */
    struct uid last_given;
    bool has_looked, ended;
    struct resolution next;
};

static bool is_wanted(const ckpt_watch *watch, const struct summary *summary)
{
    const char *metric = watch->options.metric;
    return summary->step >= watch->options.from_step && summary->step <= watch->last_step &&
           !(metric && metrics_find(summary->metrics, metric)) &&
           !map_get(&watch->done, &summary->id, sizeof summary->id);
}

static int consider(ckpt_watch *watch, const struct run_state *run,
                    const struct checkpoint_state *checkpoint)
{
    ckpt_store *store = watch->run->store;
    const struct summary *summary = &checkpoint->summary;
    if (!is_wanted(watch, summary))
        return CKPT_OK;
    if (checkpoint->state == CKPT_STATE_REMOVED) {
        if (watch->has_looked || summary->step == watch->last_step)
            store_warn(store,
                       "%s@%" PRId64 " was removed before the watch came to it: a hold rule keeps "
                       "checkpoints until their metric arrives",
                       run->name, summary->step);
        return map_mark(&watch->done, &summary->id, sizeof summary->id);
    }
    if (watch->next.list ||
        map_get(&watch->unloadable, &checkpoint->references.save, sizeof(struct uid)))
        return CKPT_OK;
    if (checkpoint->state == CKPT_STATE_DAMAGED) {
        store_warn(store, "the watch passes over %s@%" PRId64 ", which is known to be damaged",
                   run->name, summary->step);
        return map_mark(&watch->unloadable, &checkpoint->references.save, sizeof(struct uid));
    }
    TRY(list_new(&watch->next.list));
    return list_add(watch->next.list, run, checkpoint);
}

/* It looks past only those that cannot be loaded or lie beyond its end, never past the one that it
 * gave last, and leaves the rest without a word. */
static int consider_newest(ckpt_watch *watch, const struct run_state *run)
{
    for (size_t i = run->checkpoints.count; !watch->next.list && i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        const struct summary *summary = &checkpoint->summary;
        bool counts = checkpoint_exists(checkpoint) && summary->step <= watch->last_step;
        if (uid_equal(summary->id, watch->last_given) || (counts && !is_wanted(watch, summary)))
            break;
        TRY(counts || summary->step == watch->last_step ? consider(watch, run, checkpoint)
                                                        : CKPT_OK);
    }
    return CKPT_OK;
}

/* Only the latest counts, so a run that is rolled back or trained further has not ended. */
static bool has_reached_end(const ckpt_watch *watch, const struct run_state *run)
{
    const struct checkpoint_state *latest = run_last(run, false);
    if (!latest || !watch->options.until)
        return false;
    if (!watch->last_tag)
        return latest->summary.step >= watch->last_step;
    const struct run_tag *tagged = run_find_tag(run, watch->last_tag);
    return tagged && uid_equal(tagged->id, latest->summary.id);
}

static int look_for_next(void *arg, struct state *state)
{
    ckpt_watch *watch = arg;
    if (!watch->has_looked && state_require_undamaged(state, "a complete watch") != CKPT_OK)
        store_warn(watch->run->store, "%s", ckpt_error_message());
    struct run_state *run;
    TRY(state_find_run(&run, state, watch->run->name));
    bool wants_newest = watch->options.flags & CKPT_WATCH_NEWEST;
    TRY(run && wants_newest ? consider_newest(watch, run) : CKPT_OK);
    for (size_t i = 0; run && !wants_newest && i < run->checkpoints.count; i++)
        TRY(consider(watch, run, &run->checkpoints.items[i]));
    watch->ended = run && has_reached_end(watch, run);
    watch->has_looked = true;
    return CKPT_OK;
}

static int give_up(const ckpt_watch *watch)
{
    if (!watch->options.until)
        return CKPT_OK;
    return fail(CKPT_ETIMEDOUT,
                "run \"%s\" in %s has had no new checkpoint for %g s, and has yet to reach %s %s",
                watch->run->name, store_address(watch->run->store),
                (double)watch->options.idle_ms / 1000, watch->last_tag ? "the tag" : "step",
                watch->options.until);
}

static int wait_for_next(ckpt_op *op, void *arg)
{
    ckpt_watch *watch = arg;
    const cancel_flag *cancel = &op_meter(op)->cancel;
    int64_t started_ms = clock_steady_ms(), delay_ms = FIRST_POLL_MS;
    for (;;) {
        /* Taken first, so that the last look begins after the time is up. */
        int64_t waited_ms = clock_steady_ms() - started_ms, longest_ms = watch->options.poll_ms;
        TRY(log_look(&watch->run->store->log, look_for_next, watch, cancel));
        if (watch->next.list || watch->ended)
            return CKPT_OK;
        int64_t left_ms = watch->options.idle_ms ? watch->options.idle_ms - waited_ms : INT64_MAX;
        if (left_ms <= 0)
            return give_up(watch);
        longest_ms = left_ms < longest_ms ? left_ms : longest_ms;
        delay_ms = delay_ms < longest_ms ? delay_ms : longest_ms;
        TRY(backoff_sleep(&delay_ms, longest_ms, cancel));
    }
}

static void release_nothing(void *arg)
{
    (void)arg;
}

/* On the leader. Leaves `resolution` empty at the end of the watch. */
static int choose_next(struct resolution *resolution, ckpt_watch *watch, int64_t timeout_ms)
{
    if (!watch->waiting) {
        resolution_free(&watch->next);
        TRY(op_start(&watch->waiting, wait_for_next, release_nothing, watch));
    }
    if (!op_join(watch->waiting, timeout_ms))
        return fail(CKPT_EPENDING, "run \"%s\" has no new checkpoint yet", watch->run->name);
    int rc = op_take_unseen(watch->waiting);
    op_release(watch->waiting);
    watch->waiting = NULL;
    TRY(rc);
    *resolution = watch->next;
    watch->next = (struct resolution){0};
    return CKPT_OK;
}

static int load(const ckpt_watch *watch, ckpt_checkpoint *checkpoint)
{
    const ckpt_watch_options *options = &watch->options;
    if (options->flags & CKPT_WATCH_NEWEST)
        TRY(group_agree(&watch->run->group,
                        options->piece_count > 0
                            ? load_and_wait(checkpoint, options->pieces, options->piece_count, true)
                            : CKPT_OK));
    return checkpoint_restore_together(checkpoint, options->pieces, options->piece_count,
                                       options->restore, options->restore_arg);
}

struct attempt {
    ckpt_watch *watch;
    struct uid id, save;
    struct failure result;
};

/* If the checkpoint is still there, then what was not found is one of its entries. */
static int look_for_removal(void *arg, struct state *state)
{
    const struct attempt *tried = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, tried->watch->run->name));
    const struct checkpoint_state *checkpoint = run ? run_find(run, tried->id) : NULL;
    bool stands = checkpoint && checkpoint_exists(checkpoint) &&
                  uid_equal(checkpoint->references.save, tried->save);
    return stands ? failure_raise(&tried->result) : CKPT_OK;
}

/* On the leader. Fails unless the checkpoint loaded, or the watch can go on without it. */
static int take_note(struct attempt *tried)
{
    ckpt_watch *watch = tried->watch;
    if (tried->result.status == CKPT_OK) {
        watch->last_given = tried->id;
        return map_mark(&watch->done, &tried->id, sizeof tried->id);
    }
    if (tried->result.status == CKPT_ENOTFOUND)
        return log_look(&watch->run->store->log, look_for_removal, tried, NULL);
    store_warn(watch->run->store, "the watch passes over a checkpoint: %s", tried->result.message);
    return map_mark(&watch->unloadable, &tried->save, sizeof tried->save);
}

/* `*again` is set if the checkpoint was damaged, or removed under the load. */
static int try_next(ckpt_checkpoint **out, bool *again, ckpt_watch *watch, int64_t timeout_ms)
{
    struct group *group = &watch->run->group;
    struct resolution resolution = {0};
    int rc = group_agree(group, group_leads(group) ? choose_next(&resolution, watch, timeout_ms)
                                                   : CKPT_OK);
    if (rc != CKPT_OK) {
        resolution_free(&resolution);
        return rc;
    }
    const struct list_item *item = resolution_item(&resolution);
    struct attempt tried = {.watch = watch};
    if (item) {
        tried.id = item->description.summary.id;
        tried.save = item->save;
    }
    rc = checkpoint_open_together(out, watch->run, &resolution, CKPT_OK);
    if (rc == CKPT_OK && !*out)
        return CKPT_OK;
    rc = failure_keep(&tried.result, rc == CKPT_OK ? load(watch, *out) : rc);
    *again = rc != CKPT_OK;
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT || rc == CKPT_ENOTFOUND)
        rc = group_agree(group, group_leads(group) ? take_note(&tried) : CKPT_OK);
    struct failure outcome = {0};
    if (failure_keep(&outcome, rc) != CKPT_OK || *again) {
        ckpt_checkpoint_close(*out);
        *out = NULL;
    }
    return failure_raise(&outcome);
}

int ckpt_watch_next(ckpt_checkpoint **checkpoint, ckpt_watch *watch, int64_t timeout_ms)
{
    REQUIRE(checkpoint);
    *checkpoint = NULL;
    REQUIRE(watch);
    TRY(run_check(watch->run));
    bool again = true;
    while (again) {
        again = false;
        TRY(try_next(checkpoint, &again, watch, timeout_ms));
    }
    return CKPT_OK;
}

static int read_end(ckpt_watch *watch)
{
    const char *until = watch->options.until;
    watch->last_step = INT64_MAX;
    if (!until)
        return CKPT_OK;
    if (!*until || until[strspn(until, "0123456789")] != '\0') {
        watch->last_tag = until;
        int rc = tag_check(until);
        return rc == CKPT_OK ? rc : fail_within(rc, "a watch ends at a step or a tag");
    }
    errno = 0;
    watch->last_step = strtoll(until, NULL, 10);
    return errno == 0 ? CKPT_OK : fail(CKPT_EINVAL, "the step %s is too large", until);
}

static int configure(ckpt_watch *watch, const ckpt_watch_options *given)
{
    ckpt_watch_options *options = &watch->options;
    TRY(options_copy(options, sizeof *options, given, "ckpt_watch_options"));
    TRY(flags_check(options->flags, CKPT_WATCH_NEWEST));
    if ((options->flags & CKPT_WATCH_NEWEST) &&
        (run_gathers(watch->run) || run_has_nodes(watch->run)))
        return fail(CKPT_EINVAL,
                    "to follow the newest checkpoint, every rank must see one store: open the run "
                    "without a gather, and if it is on several disks, in its mirror");
    if (options->from_step < 0 || options->idle_ms < 0 || options->poll_ms < 0)
        return fail(CKPT_EINVAL, "a watch's first step and its times cannot be negative");
    options->poll_ms = options->poll_ms ? (int64_t)min_u64((uint64_t)options->poll_ms, INT32_MAX)
                                        : DEFAULT_POLL_MS;
    if (options->metric) {
        TRY(label_check(options->metric, "a metric"));
        if (!(options->metric = arena_strdup(&watch->arena, options->metric)))
            return CKPT_ENOMEM;
    }
    if (options->until && !(options->until = arena_strdup(&watch->arena, options->until)))
        return CKPT_ENOMEM;
    return read_end(watch);
}

static int agree_on_flags(struct group *group, int status, uint32_t own)
{
    uint32_t any = own;
    TRY(group_compare(group, status, 0, &any));
    return group_agree(
        group, any == own ? CKPT_OK
                          : fail(CKPT_EINVAL, "the ranks disagree on whether to watch the newest"));
}

int ckpt_watch_open(ckpt_watch **watch, ckpt_run *run, const ckpt_watch_options *options)
{
    REQUIRE(watch);
    *watch = NULL;
    TRY(run_check(run));
    ckpt_watch *opened = mem_alloc(1, sizeof *opened);
    if (opened)
        opened->run = run_retain(run);
    int rc = opened ? configure(opened, options) : CKPT_ENOMEM;
    rc = agree_on_flags(&run->group, rc, rc == CKPT_OK ? opened->options.flags : 0);

    if (rc == CKPT_OK)
        *watch = opened;
    else
        ckpt_watch_close(opened);
    return rc;
}

void ckpt_watch_close(ckpt_watch *watch)
{
    if (!watch || watch->run->store->owner != getpid())
        return;
    ckpt_op_cancel(watch->waiting);
    ckpt_op_close(watch->waiting);
    resolution_free(&watch->next);
    map_free(&watch->done);
    map_free(&watch->unloadable);
    arena_free(&watch->arena);
    run_release(watch->run);
    mem_free(watch);
}
