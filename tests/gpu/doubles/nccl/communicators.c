/* Communicators, from joining to their end. One that does not block answers ncclInProgress, and
 * does what was asked only after it has been polled. */
#include "tests/gpu/doubles/nccl/internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

static struct ncclComm *all_comms;

/* Collectives from another thread could interleave with the application's, and deadlock. */
void call_begin(const char *call, const void *caller)
{
    double_lock(call, caller);
    if (gettid() != getpid())
        double_violation("NCCL was called from a thread other than the test's");
}

ncclResult_t call_end(ncclResult_t result)
{
    double_unlock();
    return result;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "the network failed" : "the double refused";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return "";
}

static struct ncclComm *find(ncclComm_t handle)
{
    for (struct ncclComm *ncclComm = all_comms; ncclComm; ncclComm = ncclComm->next)
        if (ncclComm == handle && !ncclComm->is_gone)
            return ncclComm;
    double_violation("the communicator was destroyed, or never made");
}

static bool in_progress(const struct ncclComm *comm)
{
    return comm->polls_left > 0 || comm->shared->joined < comm->size ||
           (comm->is_finalised && comm->unfinished > 0);
}

struct ncclComm *comm_ready(ncclComm_t handle)
{
    struct ncclComm *comm = find(handle);
    if (!comm->error && in_progress(comm))
        double_violation("the communicator's last call is still in progress");
    return comm;
}

static ncclResult_t settle(struct ncclComm *comm)
{
    comm->has_news = true;
    if (!comm->blocks) {
        comm->polls_left = POLLS_IN_PROGRESS;
        return ncclInProgress;
    }
    while (in_progress(comm))
        double_nap();
    return ncclSuccess;
}

static ncclResult_t enqueue_held_back(struct ncclComm *comm)
{
    struct work *group = comm->held_back;
    comm->held_back = NULL;
    if (group && double_enqueue(comm->held_stream, group) != cudaSuccess)
        comm->error = ncclUnhandledCudaError;
    return comm->error;
}

ncclResult_t comm_launch(struct ncclComm *comm, struct work *group, cudaStream_t stream)
{
    comm->held_back = group;
    comm->held_stream = stream;
    return settle(comm) ?: enqueue_held_back(comm);
}

static ncclResult_t make_id(ncclUniqueId *id)
{
    unsigned long long random;
    if (double_fault_strikes() || getrandom(&random, sizeof random, 0) != sizeof random)
        return ncclSystemError;
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "/chunkpoint-nccl-double-%llx", random);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    return CALL(make_id(uniqueId));
}

static struct meeting *meet(const ncclUniqueId *id, int rank, int size)
{
    int file = shm_open(id->internal, O_RDWR | O_CREAT, 0600);
    struct meeting *shared =
        file < 0 || ftruncate(file, sizeof *shared) != 0
            ? MAP_FAILED
            : mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED)
        double_violation("the id is not from ncclGetUniqueId");
    close(file);
    if (atomic_fetch_or(&shared->ranks, 1u << rank) & (1u << rank))
        double_violation("rank %d joined twice", rank);
    if (++shared->joined == size)
        shm_unlink(id->internal);
    return shared;
}

static ncclResult_t join(ncclComm_t *handle, int size, const ncclUniqueId *id, int rank,
                         const ncclConfig_t *config)
{
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    *handle = NULL;
    if (size > MOST_RANKS || rank < 0 || rank >= size || (config && config->magic != fresh.magic))
        return ncclInvalidArgument;
    if (double_fault_strikes())
        return ncclSystemError;
    struct ncclComm *comm = double_alloc(sizeof *comm);
    *comm = (struct ncclComm){.next = all_comms,
                              .id = *id,
                              .shared = meet(id, rank, size),
                              .rank = rank,
                              .size = size,
                              .device = double_current_device(),
                              .blocks = !config || config->blocking != 0,
                              .of_library = double_in_library()};
    if (comm->of_library)
        tally_add(&double_tallies()->communicators, 0);
    *handle = all_comms = comm;
    return settle(comm);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    return CALL(join(comm, nranks, &commId, rank, config));
}

static ncclResult_t poll_state(struct ncclComm *comm, ncclResult_t *state)
{
    if (comm->has_news && double_fault_strikes())
        comm->error = ncclRemoteError;
    comm->has_news = false;
    if (!comm->error && comm->polls_left > 0 && --comm->polls_left == 0)
        enqueue_held_back(comm);
    *state = comm->error ?: in_progress(comm) ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    return CALL(poll_state(find(comm), asyncError));
}

static ncclResult_t give(int *out, int value)
{
    if (double_fault_strikes())
        return ncclInternalError;
    *out = value;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    return CALL(give(count, comm_ready(comm)->size));
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    return CALL(give(rank, comm_ready(comm)->rank));
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    return CALL(give(device, comm_ready(comm)->device));
}

static ncclResult_t finalise(struct ncclComm *comm)
{
    if (comm->is_finalised)
        return ncclInvalidArgument;
    if (comm->error || double_fault_strikes())
        return comm->error = comm->error ?: ncclSystemError;
    comm->is_finalised = true;
    return settle(comm);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    return CALL(finalise(comm_ready(comm)));
}

/* Its queued work ends at its next step, having moved nothing more. */
static ncclResult_t leave(struct ncclComm *comm)
{
    if (group_is_open())
        double_violation("a group was left open");
    if (comm->held_back) {
        comm->held_back->release(comm->held_back);
        free(comm->held_back);
    }
    comm->is_gone = true;
    if (comm->of_library)
        tally_remove(&double_tallies()->communicators, 0);
    shm_unlink(comm->id.internal);
    munmap(comm->shared, sizeof *comm->shared);
    return ncclSuccess;
}

static ncclResult_t destroy(struct ncclComm *comm)
{
    if (comm->error || comm->unfinished > 0)
        double_violation("a communicator that has failed or has work must be aborted");
    return leave(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    return CALL(destroy(comm_ready(comm)));
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    return CALL(comm ? leave(find(comm)) : ncclSuccess);
}
