#include "engine/ops/meeting.h"

#include "engine/ops/signals.h"

#include <string.h>
#include <sys/utsname.h>

typedef enum transport {
    NO_GATHER,
    BY_CALLBACK,
    BY_CALLERS_NCCL,
    BY_OWN_NCCL
} transport;

/* What must be the same on every rank. The run's name follows it. */
typedef struct greeting {
    uid token;
    struct {
        uint64_t transport, writers, window_bytes;
    } terms;
} greeting;

static transport transport_of(const ckpt_run *run)
{
    const ckpt_comm *comm = &run->gate.comm;
    if (!run_gathers(run))
        return NO_GATHER;
    if (comm->nccl)
        return BY_CALLERS_NCCL;
    return comm->flags & CKPT_COMM_CREATE_NCCL ? BY_OWN_NCCL : BY_CALLBACK;
}

static int borrow_nccl(ckpt_run *run)
{
    window *gate = &run->gate;
    TRY(window_open_on_device(gate, ((size_t)gate->comm.world_size + 1) * GROUP_SLICE_BYTES));
    return fabric_borrow(&gate->net, &gate->comm);
}

int meeting_connect(ckpt_run *run, const ckpt_run_options *options)
{
    ckpt_comm comm;
    TRY(group_read_comm(&comm, options->comm));
    uint64_t size = options->window_bytes ? options->window_bytes : DEFAULT_WINDOW_BYTES;
    run->gate = (window){.comm = comm,
                         .size = options->flags & CKPT_RUN_GATHER ? size : 0,
                         .timeout_ms = run->store->options.timeout_ms};
    run->seat = comm.rank;
    run->seat_count = comm.world_size;
    bool only_nccl = comm.nccl && !comm.all_gather && comm.world_size > 1;
    if (only_nccl)
        TRY(borrow_nccl(run));
    if (only_nccl || (comm.all_gather && (options->flags & CKPT_RUN_GATHER))) {
        comm.all_gather = window_all_gather;
        comm.arg = &run->gate;
    }
    return group_init(&run->ranks, &comm);
}

static int check_terms(const ckpt_run *run)
{
    const ckpt_comm *comm = &run->gate.comm;
    if (comm->flags & ~(uint64_t)CKPT_COMM_CREATE_NCCL)
        return fail(CKPT_EUNSUPPORTED, "the communicator has a flag that this release lacks");
    if (!run_gathers(run))
        return run->options.writers || run->options.window_bytes
                   ? fail(CKPT_EINVAL, "writers and a window are for a run that gathers")
                   : CKPT_OK;
    if (run->gate.size < MIN_WINDOW_BYTES)
        return fail(CKPT_EINVAL, "a gather's window must be at least %d MiB",
                    MIN_WINDOW_BYTES >> 20);
    if (group_is_apart(&run->ranks))
        return fail(CKPT_EINVAL, "a gather needs an all_gather function or an NCCL communicator");
    if (comm->world_size > 1 && transport_of(run) == BY_CALLBACK && !comm->exchange)
        return fail(CKPT_EINVAL, "a gather needs an exchange function or NCCL");
    return CKPT_OK;
}

static greeting greeting_of(const ckpt_run *run)
{
    return (greeting){run->token, {transport_of(run), run->options.writers, run->gate.size}};
}

/* Takes the token from rank 0's greeting, which must be for the same run in the same store. Ranks
 * that gather can do without the store. */
static int accept_greeting(bool *sees_store, ckpt_run *run, const buffer *bytes)
{
    greeting said, own = greeting_of(run);
    memcpy(&said, bytes->data, sizeof said);
    run->token = said.token;
    const char *name = (const char *)bytes->data + sizeof said;
    if (strcmp(name, run->name) != 0)
        return fail(CKPT_EINVAL, "it opened the run \"%s\", and rank 0 \"%s\"", run->name, name);
    if (memcmp(&said.terms, &own.terms, sizeof own.terms) != 0)
        return fail(CKPT_EINVAL, "its options for gathering are not those of rank 0");
    if (run->store->options.flags & CKPT_STORE_READ_ONLY)
        return CKPT_OK;
    int rc = signal_find_hello(run->store, run->token);
    if (rc == CKPT_OK)
        rc = store_prepare_write(run->store, NULL);
    *sees_store = rc == CKPT_OK;
    return run_gathers(run) && !group_leads(&run->ranks) ? CKPT_OK : rc;
}

static int greet(bool *sees_store, ckpt_run *run, int status)
{
    ckpt_store *store = run->store;
    bool leads = run->ranks.comm.rank == 0;
    buffer bytes = {0};
    if (status == CKPT_OK && leads) {
        greeting own = greeting_of(run);
        buffer_put(&bytes, &own, sizeof own);
        buffer_put(&bytes, run->name, strlen(run->name) + 1);
    }
    bool greeted = status == CKPT_OK && leads && !(store->options.flags & CKPT_STORE_READ_ONLY);
    if (greeted)
        status = signal_put_hello(store, run->token);
    failure result = {0};
    if (failure_keep(&result, group_broadcast(&run->ranks, status, &bytes)) == CKPT_OK)
        failure_keep(&result, group_agree(&run->ranks, accept_greeting(sees_store, run, &bytes)));
    buffer_free(&bytes);
    if (greeted)
        signal_remove(store, run->token, SIGNAL_HELLO);
    return failure_raise(&result);
}

static int create_nccl(ckpt_run *run)
{
    window *gate = &run->gate;
    buffer id = {0};
    int rc = window_open_on_device(gate, 0);
    if (rc == CKPT_OK && group_leads(&run->ranks) && buffer_extend(&id, NCCL_ID_BYTES))
        rc = gate->net.nccl->new_id(id.data);
    rc = group_broadcast(&run->ranks, rc, &id);
    if (rc == CKPT_OK)
        rc = group_agree(&run->ranks, fabric_join(&gate->net, id.data, &gate->comm));
    buffer_free(&id);
    return rc;
}

static int choose_crew(crew *out, const ckpt_run *run, const collected *all)
{
    /* Each rank said as much, so the bytes are one array. */
    return crew_choose(out, (const presence *)all->bytes.data, run->ranks.comm.world_size,
                       run->options.writers);
}

int meeting_choose_crew(crew *out, ckpt_run *run, bool sees_store, int status)
{
    struct utsname machine = {0};
    uname(&machine);
    checksum node = checksum_of(machine.nodename, strlen(machine.nodename));
    presence own = {.sees_store = sees_store};
    memcpy(&own.node, &node, sizeof own.node);
    collected all;
    int rc = group_collect(&all, &run->ranks, status, (ckpt_bytes){&own, sizeof own});
    if (rc == CKPT_OK)
        rc = group_agree(&run->ranks, choose_crew(out, run, &all));
    collected_free(&all);
    return rc;
}

static int prepare_to_gather(ckpt_run *run, bool sees_store)
{
    transport way = run->ranks.comm.world_size > 1 ? transport_of(run) : BY_CALLBACK;
    if (way == BY_OWN_NCCL)
        TRY(create_nccl(run));
    int rc = way == BY_CALLERS_NCCL && !run->gate.net.nccl ? borrow_nccl(run) : CKPT_OK;
    TRY(meeting_choose_crew(&run->staff, run, sees_store, rc));
    run->seat = (uint32_t)rank_list_find(&run->staff.seats, run->ranks.comm.rank);
    run->seat_count = (uint32_t)run->staff.seats.count;
    return CKPT_OK;
}

int meeting_hold(ckpt_run *run, int status)
{
    bool confers = run->ranks.comm.all_gather, sees_store = true;
    bool writes = !(run->store->options.flags & CKPT_STORE_READ_ONLY);
    if (status == CKPT_OK)
        status = check_terms(run);
    /* A job should learn of an unwritable store now, and not an hour later at its first save. */
    if (status == CKPT_OK && writes && run->ranks.comm.rank == 0 && (run_is_job(run) || confers))
        status = store_prepare_write(run->store, NULL);
    TRY(confers ? greet(&sees_store, run, status) : status);
    return run_gathers(run) ? prepare_to_gather(run, sees_store) : CKPT_OK;
}
