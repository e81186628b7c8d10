/* Opening a run. Rank 0 sends the others a handshake, from which each checks that it has the same
 * run and settings, and finds out whether it sees the same store. */
#include "engine/run/open.h"

#include "base/cores.h"
#include "engine/gather/setup.h"
#include "engine/nodes/census.h"
#include "engine/ranks/signals.h"
#include "engine/run/blind.h"
#include "engine/run/open_mirror.h"
#include "engine/state/refs.h"

#include <string.h>

enum transport {
    NO_GATHER,
    BY_CALLBACK,
    BY_CALLERS_NCCL,
    BY_OWN_NCCL
};

/* What must be the same on every rank. */
struct gather_settings {
    uint64_t transport, writers, window_bytes;
    uint64_t allows_nodes;
};

/* What rank 0 tells the others. The run's name follows it. They know its store by its hello signal,
 * or if it may not write one, by the last record of its log. */
struct handshake {
    struct uid token;
    struct gather_settings settings;
    uint64_t has_hello, last_record;
    struct checksum record_check;
};

static enum transport transport_of(const ckpt_run *run)
{
    const ckpt_comm *comm = &run->gather.window.comm;
    if (!run_gathers(run))
        return NO_GATHER;
    if (comm->nccl)
        return BY_CALLERS_NCCL;
    return comm->flags & CKPT_COMM_CREATE_NCCL ? BY_OWN_NCCL : BY_CALLBACK;
}

static int borrow_nccl(ckpt_run *run)
{
    struct window *window = &run->gather.window;
    TRY(window_open_on_device(window, ((size_t)window->comm.world_size + 1) * GROUP_SLICE_BYTES));
    return nccl_comm_borrow(&window->nccl_comm);
}

/* Makes the run's group. It does no collective step, so a failure here reaches no other rank. */
static int connect_ranks(ckpt_run *run, const ckpt_run_options *options)
{
    ckpt_comm comm;
    TRY(group_read_comm(&comm, options->comm));
    uint64_t size = options->window_bytes ? options->window_bytes : DEFAULT_WINDOW_BYTES;
    run->gather.window = (struct window){.comm = comm,
                                         .size = options->flags & CKPT_RUN_GATHER ? size : 0,
                                         .timeout_ms = run->store->options.timeout_ms};
    run->part_number = comm.rank;
    run->part_count = comm.world_size;
    if (comm.nccl && !comm.all_gather && comm.world_size > 1) {
        TRY(borrow_nccl(run));
        comm.all_gather = window_all_gather;
        comm.arg = &run->gather.window;
    }
    return group_init(&run->group, &comm, &run->gather.window.broken);
}

/* Whether each node may have a folder of its own. */
static bool allows_nodes(const ckpt_run *run)
{
    return !run_gathers(run) && run_is_job(run) &&
           (run->options.mirror || (run->options.flags & CKPT_RUN_NODE_LOCAL));
}

static int check_gather_settings(const ckpt_run *run)
{
    const ckpt_comm *comm = &run->gather.window.comm;
    if (comm->flags & ~(uint64_t)CKPT_COMM_CREATE_NCCL)
        return fail(CKPT_EUNSUPPORTED, "the communicator has a flag that this release lacks");
    if ((run->options.flags & CKPT_RUN_NODE_LOCAL) &&
        (!allows_nodes(run) || group_lacks_collectives(&run->group)))
        return fail(CKPT_EINVAL,
                    "node-local disks are for a training job that has collectives, and "
                    "does not gather");
    if (!run_gathers(run))
        return run->options.writers || run->options.window_bytes
                   ? fail(CKPT_EINVAL, "writers and a window are for a run that gathers")
                   : CKPT_OK;
    if (run->gather.window.size < MIN_WINDOW_BYTES)
        return fail(CKPT_EINVAL, "a gather's window must be at least %d MiB",
                    MIN_WINDOW_BYTES >> 20);
    if (group_lacks_collectives(&run->group))
        return fail(CKPT_EINVAL, "a gather needs an all_gather function or an NCCL communicator");
    if (comm->world_size > 1 && transport_of(run) == BY_CALLBACK && !comm->exchange)
        return fail(CKPT_EINVAL, "a gather needs an exchange function or NCCL");
    return CKPT_OK;
}

static struct gather_settings gather_settings_of(const ckpt_run *run)
{
    return (struct gather_settings){transport_of(run), run->options.writers,
                                    run->gather.window.size, allows_nodes(run)};
}

static bool may_write(const ckpt_run *run)
{
    return !(run->store->options.flags & CKPT_STORE_READ_ONLY);
}

/* Until the nodes are known, any disk may be one of several. */
static int blame_if_apart(const ckpt_run *run, int status)
{
    return allows_nodes(run) && run->group.comm.all_gather ? node_blame(run->store, status)
                                                           : status;
}

static int look_at_last_record(void *arg, struct state *state)
{
    struct handshake *own = arg;
    own->last_record = state->broken_at == 0 ? state->number : 0;
    own->record_check = state->check;
    return CKPT_OK;
}

static int compose_handshake(struct buffer *bytes, ckpt_run *run)
{
    struct handshake own = {.settings = gather_settings_of(run), .has_hello = may_write(run)};
    TRY(random_fill(&run->token, sizeof run->token));
    own.token = run->token;
    if (own.has_hello)
        TRY(blame_if_apart(run, signal_put_hello(run->store, own.token)));
    else if (run_gathers(run)) /* other read-only ranks may each load from a copy of their own */
        TRY(log_look(&run->store->log, look_at_last_record, &own, NULL));
    buffer_put(bytes, &own, sizeof own);
    buffer_put(bytes, run->name, strlen(run->name) + 1);
    return CKPT_OK;
}

static int accept_handshake(struct handshake *handshake, ckpt_run *run, const struct buffer *bytes)
{
    memcpy(handshake, bytes->data, sizeof *handshake);
    run->token = handshake->token;
    const char *name = (const char *)bytes->data + sizeof *handshake;
    if (strcmp(name, run->name) != 0)
        return fail(CKPT_EINVAL, "it opened the run \"%s\", and rank 0 \"%s\"", run->name, name);
    struct gather_settings own = gather_settings_of(run);
    if (handshake->settings.allows_nodes != own.allows_nodes && !run_gathers(run) &&
        handshake->settings.transport == NO_GATHER)
        return fail(CKPT_EINVAL, "every rank or none must be given the mirror, or node_local");
    if (memcmp(&handshake->settings, &own, sizeof own) != 0)
        return fail(CKPT_EINVAL, "its options for gathering are not those of rank 0");
    return CKPT_OK;
}

static bool has_last_record(ckpt_store *store, const struct handshake *handshake)
{
    struct record record;
    struct buffer object = {0};
    bool same =
        log_read(&record, &object, store->storage, handshake->last_record, NULL) == CKPT_OK &&
        checksum_equal(envelope_checksum(&object), handshake->record_check);
    record_free(&record);
    buffer_free(&object);
    return same;
}

static int find_store(const ckpt_run *run, const struct handshake *handshake)
{
    int rc = handshake->has_hello ? signal_find_hello(run->store, handshake->token) : CKPT_OK;
    if (rc == CKPT_ENOTFOUND ||
        (handshake->last_record > 0 && !has_last_record(run->store, handshake)))
        return fail(CKPT_EINVAL,
                    "%s is not the store that rank 0 sees: give every rank the same path on a "
                    "shared filesystem or an s3:// address; or, for a disk in each node, give the "
                    "run a mirror or node_local; or have the run gather",
                    node_label(run->store).text);
    return rc == CKPT_OK && handshake->has_hello && may_write(run)
               ? store_prepare_write(run->store, NULL)
               : rc;
}

/* The others' failure to find the hello means nothing unless it is still there after they looked.
 */
static int confirm_hello(bool *lost, ckpt_run *run, const struct handshake *handshake)
{
    int rc = group_leads(&run->group) && handshake->has_hello
                 ? signal_find_hello(run->store, handshake->token)
                 : CKPT_OK;
    *lost = rc == CKPT_ENOTFOUND;
    TRY(group_agree(&run->group, *lost ? CKPT_OK : rc));
    return group_any(&run->group, lost);
}

struct share_query {
    const char *run;
    bool found;
};

static int look_for_shares(void *arg, struct state *state)
{
    struct share_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->run));
    VEC_EACH (checkpoint, &run->checkpoints)
        query->found |= checkpoint_exists(checkpoint) && summary_is_share(&checkpoint->summary);
    VEC_EACH (held, &run->held_saves)
        query->found |= summary_is_share(&held->summary);
    return CKPT_OK;
}

/* Ranks that only read cannot look for each other's folders, and need to only if those have shares.
 */
static int find_nodes(ckpt_run *run, bool missed)
{
    struct share_query query = {.run = run->name, .found = missed};
    if (!may_write(run)) {
        TRY(group_agree(&run->group, log_look(&run->store->log, look_for_shares, &query, NULL)));
        TRY(group_any(&run->group, &query.found));
    }
    if (!query.found)
        return CKPT_OK;
    run->nodes = (struct nodes){
        .group = &run->group, .disk = run->store, .mirror = run->options.mirror, .run = run->name};
    TRY(nodes_find(&run->nodes, run->token));
    if (run->nodes.map.count == 1) /* the hello was only slow to show */
        nodes_free(&run->nodes);
    else
        run->history = run->nodes.history;
    return CKPT_OK;
}

/* Ranks that gather can do without the store. */
static int seek_store(bool *sees_store, bool *hello_lost, ckpt_run *run,
                      const struct handshake *handshake)
{
    struct failure own = {0};
    *sees_store =
        group_leads(&run->group) || failure_keep(&own, find_store(run, handshake)) == CKPT_OK;
    bool missed = !*sees_store;
    TRY(group_any(&run->group, &missed));
    if (missed)
        TRY(confirm_hello(hello_lost, run, handshake));
    if (!*hello_lost && allows_nodes(run))
        return find_nodes(run, missed);
    if (!missed || *hello_lost || run_gathers(run))
        return CKPT_OK;
    return group_agree(&run->group, failure_raise(&own));
}

static int shake_hands_once(bool *sees_store, bool *hello_lost, ckpt_run *run, int status)
{
    bool speaks = status == CKPT_OK && group_leads(&run->group);
    struct buffer bytes = {0};
    struct handshake handshake;
    int rc = group_broadcast(&run->group, speaks ? compose_handshake(&bytes, run) : status, &bytes);
    if (rc == CKPT_OK)
        rc = group_agree(&run->group, accept_handshake(&handshake, run, &bytes));
    if (rc == CKPT_OK)
        rc = seek_store(sees_store, hello_lost, run, &handshake);
    struct failure result = {0};
    failure_keep(&result, rc);
    buffer_free(&bytes);
    if (speaks && may_write(run))
        signal_remove(run->store, run->token, SIGNAL_HELLO);
    return failure_raise(&result);
}

static int shake_hands(bool *sees_store, ckpt_run *run, int status)
{
    for (int attempt = 0; attempt < MOST_HELLOS; attempt++) {
        bool hello_lost = false;
        TRY(shake_hands_once(sees_store, &hello_lost, run, status));
        if (!hello_lost)
            return CKPT_OK;
    }
    return signal_fail_deleted("rank 0's store");
}

static int create_nccl(ckpt_run *run)
{
    struct window *window = &run->gather.window;
    struct buffer id = {0};
    int rc = window_open_on_device(window, 0);
    if (rc == CKPT_OK && group_leads(&run->group) && buffer_extend(&id, NCCL_ID_BYTES))
        rc = window->nccl_comm.nccl->new_id(id.data);
    rc = group_broadcast(&run->group, rc, &id);
    if (rc == CKPT_OK)
        rc = group_agree(&run->group, nccl_comm_join(&window->nccl_comm, id.data));
    buffer_free(&id);
    return rc;
}

static int prepare_to_gather(ckpt_run *run, bool sees_store)
{
    enum transport transport = run->group.comm.world_size > 1 ? transport_of(run) : BY_CALLBACK;
    if (transport == BY_OWN_NCCL)
        TRY(create_nccl(run));
    int rc = transport == BY_CALLERS_NCCL && !run->gather.window.nccl_comm.nccl ? borrow_nccl(run)
                                                                                : CKPT_OK;
    TRY(gather_choose_writers(&run->gather.writer_set, &run->group, run->options.writers,
                              sees_store, rc));
    if (transport != BY_CALLBACK)
        TRY(group_agree(&run->group,
                        window_connect(&run->gather.window, &run->gather.writer_set.writers)));
    run->part_number =
        (uint32_t)rank_list_find(&run->gather.writer_set.part_ranks, run->group.comm.rank);
    run->part_count = (uint32_t)run->gather.writer_set.part_ranks.count;
    return blind_survey_disks(run);
}

static void init_workspace(ckpt_run *run)
{
    store_init_workspace(run->store, &run->workspace);
    if (store_saves_deltas(run->store))
        workspace_make_room_for_deltas(&run->workspace);
}

static void divide_cores(void *arg, void *all, size_t size, uint32_t world_size)
{
    (void)arg, (void)size;
    core_limits_divide(all, world_size);
}

/* The ranks of a host all save at once, so more threads than its cores would only delay training.
 * In a gather a few do the work of all, and keep theirs. */
static int share_cores(ckpt_run *run)
{
    struct core_limits limits;
    core_limits_read(&limits);
    TRY(group_request(&run->group, &limits, sizeof limits, divide_cores, NULL));
    run->store->cores = core_limits_least(&limits);
    if (run->options.mirror)
        run->options.mirror->cores = run->store->cores;
    init_workspace(run);
    return CKPT_OK;
}

/* Collective. `status` is each rank's so far. */
static int join_ranks(ckpt_run *run, int status)
{
    bool is_collective = run->group.comm.all_gather, sees_store = true;
    if (status == CKPT_OK)
        status = check_gather_settings(run);
    /* A job should learn of an unwritable store now, and not an hour later at its first save. */
    if (status == CKPT_OK && may_write(run) && run->group.comm.rank == 0 &&
        (run_is_job(run) || is_collective))
        status = blame_if_apart(run, store_prepare_write(run->store, NULL));
    TRY(is_collective ? shake_hands(&sees_store, run, status) : status);
    if (run_gathers(run))
        return prepare_to_gather(run, sees_store);
    return is_collective ? share_cores(run) : CKPT_OK;
}

static int run_new(ckpt_run **out, ckpt_store *store)
{
    ckpt_run *run = *out = mem_alloc(1, sizeof *run);
    if (!run)
        return CKPT_ENOMEM;
    run->references = 1;
    run->store = run->history = store_retain(store);
    run->blind_step = -1;
    run->saved_at_ms = clock_steady_ms();
    chunk_cache_init(&run->cache);
    from_device_init(&run->from_device);
    init_workspace(run);
    run->cache.keeps_bases = store_saves_deltas(store);
    return CKPT_OK;
}

struct job_search {
    const ckpt_run *run;
    bool found;
};

static int note_save(void *arg, struct uid save)
{
    struct job_search *search = arg;
    search->found |= memcmp(save.bytes + JOB_MARK_AT, search->run->token.bytes + JOB_MARK_AT,
                            sizeof save - JOB_MARK_AT) == 0;
    return CKPT_OK;
}

/* Rank 0 may have begun a save by the time that another rank looks, but cannot have committed it.
 */
static int look_for_job(void *arg, struct state *state)
{
    struct job_search *search = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, search->run->name));
    if (!run)
        return CKPT_OK;
    VEC_EACH (checkpoint, &run->checkpoints)
        note_save(search, checkpoint->summary.id);
    if (search->run->group.comm.rank != 0)
        return CKPT_OK;
    VEC_EACH (open, &state->open)
        note_save(search, open->save);
    return run_each_ended_save(run, note_save, search);
}

/* For ranks without collectives. A `job` text that was used before would give new saves the names
 * of old ones, and overwrite their objects. */
static int check_job_is_new(const ckpt_run *run)
{
    struct job_search search = {run, false};
    TRY(log_look(&run->store->log, look_for_job, &search, NULL));
    if (!search.found)
        return CKPT_OK;
    return fail(CKPT_EEXISTS,
                "run \"%s\" has been saved to under this `job` text before: give each start of a "
                "job a new one",
                run->name);
}

static int configure(ckpt_run *run, const char *name, const ckpt_run_options *options)
{
    TRY(flags_check(options->flags, CKPT_RUN_IMPORT | CKPT_RUN_SET_POLICY |
                                        CKPT_RUN_SET_MIRROR_POLICY | CKPT_RUN_GATHER |
                                        CKPT_RUN_NODE_LOCAL));
    TRY(options->mirror ? store_check(options->mirror) : CKPT_OK);
    TRY(run_name_check(name));
    if (options->every_steps < 0 || options->every_ms < 0)
        return fail(CKPT_EINVAL, "the interval between saves cannot be negative");
    struct policy_request *policy_request = &run->job_policy.request;
    TRY(policy_copy(&policy_request->given, options->rules, options->rule_count, &run->arena));
    policy_request->is_given = options->rule_count > 0 || (options->flags & CKPT_RUN_SET_POLICY);
    run->options = *options;
    run->options.comm = NULL;
    run->options.rules = NULL;
    run->options.job = NULL;
    run->options.mirror_rules = NULL;
    run->name = arena_strdup(&run->arena, name);
    if (!run->name)
        return CKPT_ENOMEM;
    if (!group_lacks_collectives(&run->group))
        return random_fill(&run->token, sizeof run->token);
    if (!options->job || !*options->job)
        return fail(CKPT_EINVAL, "ranks need either an all_gather function or a shared `job` text");
    const char *both = arena_format(&run->arena, "%s@%s", name, options->job);
    if (!both)
        return CKPT_ENOMEM;
    struct checksum sum = checksum_of(both, strlen(both));
    memcpy(&run->token, &sum, sizeof run->token);
    return run->store->options.flags & CKPT_STORE_READ_ONLY ? CKPT_OK : check_job_is_new(run);
}

int run_new_private(ckpt_run **out, ckpt_store *store, const char *name)
{
    TRY(run_new(out, store));
    const ckpt_run_options options = {.flags = CKPT_RUN_IMPORT};
    int rc = connect_ranks(*out, &options);
    if (rc == CKPT_OK)
        rc = configure(*out, name, &options);
    if (rc != CKPT_OK) {
        run_release(*out);
        *out = NULL;
    }
    return rc;
}

static void pass_on_advice(const ckpt_run *run)
{
    if (run->group.comm.rank != 0 || !run_is_job(run) || !may_write(run))
        return;
    store_warn_of_advice(run->store, run->store);
    if (run->mirror_store)
        store_warn_of_advice(run->store, run->mirror_store);
}

int ckpt_run_open(ckpt_run **run, ckpt_store *store, const char *name,
                  const ckpt_run_options *options)
{
    REQUIRE(run);
    *run = NULL;
    TRY(store_check(store));
    ckpt_run_options settings;
    TRY(options_copy(&settings, sizeof settings, options, "ckpt_run_options"));
    ckpt_run *opened;
    TRY(run_new(&opened, store));
    int rc = connect_ranks(opened, &settings);
    if (rc == CKPT_OK)
        rc = join_ranks(opened, configure(opened, name, &settings));
    if (rc == CKPT_OK)
        rc = run_follow_removal(opened);
    if (rc == CKPT_OK && run_has_nodes(opened))
        rc = census_take_afresh(&opened->nodes);
    if (rc == CKPT_OK)
        rc = run_open_mirror(opened, &settings);
    if (rc != CKPT_OK) {
        run_release(opened);
        return rc;
    }
    pass_on_advice(opened);
    *run = opened;
    return CKPT_OK;
}
