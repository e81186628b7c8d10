/* Saves a sharded matrix from N ranks, and loads it on M ranks under another sharding.
 *
 *     mpiexec -n 4 mpi_shards save STORE     each rank saves some columns
 *     mpiexec -n 3 mpi_shards load STORE     each rank loads some rows, and checks them */
#include <chunkpoint/chunkpoint.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int64_t shape[2] = {1000, 700};

/* This is all that Chunkpoint needs from MPI. */
static int all_gather(void *arg, const void *send, void *receive, size_t size)
{
    MPI_Comm ranks = *(MPI_Comm *)arg;
    int rc = MPI_Allgather(send, (int)size, MPI_BYTE, receive, (int)size, MPI_BYTE, ranks);
    return rc == MPI_SUCCESS ? CKPT_OK : ckpt_error_set(CKPT_EIO, "MPI_Allgather gave %d", rc);
}

typedef struct shard {
    int64_t offset[2], extent[2];
    float *values;
} shard;

/* Splits one dimension evenly among the ranks. */
static int shard_new(shard *own, const ckpt_comm *comm, int split)
{
    *own = (shard){.extent = {shape[0], shape[1]}};
    own->offset[split] = shape[split] * comm->rank / comm->world_size;
    own->extent[split] = shape[split] * (comm->rank + 1) / comm->world_size - own->offset[split];
    own->values = calloc((size_t)(own->extent[0] * own->extent[1]) + 1, sizeof(float));
    return own->values ? CKPT_OK : ckpt_error_set(CKPT_ENOMEM, "no memory for the shard");
}

/* Each element's value is its index in the whole matrix. */
static float value_at(const shard *own, int64_t index)
{
    int64_t row = own->offset[0] + index / own->extent[1];
    return (float)(row * shape[1] + own->offset[1] + index % own->extent[1]);
}

static ckpt_piece describe(const shard *own)
{
    ckpt_piece piece = CKPT_PIECE_INIT;
    piece.name = "weight";
    piece.dtype = CKPT_F32;
    piece.ndim = 2;
    piece.shape = shape;
    piece.offset = own->offset;
    piece.extent = own->extent;
    piece.data = own->values;
    return piece;
}

static int save(ckpt_run *run, shard *own)
{
    for (int64_t i = 0; own->values && i < own->extent[0] * own->extent[1]; i++)
        own->values[i] = value_at(own, i);
    ckpt_piece piece = describe(own);
    return ckpt_run_save(run, 100, &piece, 1, NULL);
}

static int load(ckpt_run *run, shard *own)
{
    ckpt_piece piece = describe(own);
    ckpt_resume_options options = CKPT_RESUME_OPTIONS_INIT;
    options.mode = CKPT_RESUME_MUST;
    options.pieces = &piece;
    options.piece_count = 1;
    ckpt_checkpoint *resumed;
    int rc = ckpt_run_resume(&resumed, run, &options);
    ckpt_checkpoint_close(resumed);
    for (int64_t i = 0; rc == CKPT_OK && own->values && i < own->extent[0] * own->extent[1]; i++)
        if (own->values[i] != value_at(own, i))
            rc = ckpt_error_set(CKPT_EINVAL, "a value is not the one that was saved");
    return ckpt_run_agree(run, rc);
}

static int work(const ckpt_comm *comm, const char *address, int saves)
{
    ckpt_store_options store_options = CKPT_STORE_OPTIONS_INIT;
    store_options.flags = saves ? 0 : CKPT_STORE_READ_ONLY | CKPT_STORE_MUST_EXIST;
    ckpt_store *store;
    if (ckpt_store_open(&store, address, &store_options) != CKPT_OK) {
        /* There is no run yet through which to tell the others. */
        fprintf(stderr, "mpi_shards: %s\n", ckpt_error_message());
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    ckpt_run_options run_options = CKPT_RUN_OPTIONS_INIT;
    run_options.comm = comm;
    ckpt_run *run;
    shard own = {0};
    int rc = ckpt_run_open(&run, store, "matrix", &run_options);
    if (rc == CKPT_OK)
        rc = ckpt_run_agree(run, shard_new(&own, comm, saves ? 1 : 0));
    if (rc == CKPT_OK)
        rc = saves ? save(run, &own) : load(run, &own);

    /* Every rank has the same outcome, so one can speak for all. */
    if (comm->rank == 0 && rc == CKPT_OK)
        printf("%s on %u ranks\n", saves ? "saved" : "loaded and checked", comm->world_size);
    else if (comm->rank == 0)
        fprintf(stderr, "mpi_shards: %s\n", ckpt_error_message());
    free(own.values);
    ckpt_run_close(run);
    ckpt_store_close(store);
    return rc;
}

int main(int argc, char **argv)
{
    if (argc != 3 || (strcmp(argv[1], "save") != 0 && strcmp(argv[1], "load") != 0)) {
        fputs("usage: mpiexec -n RANKS mpi_shards save|load STORE\n", stderr);
        return 2;
    }
    /* Chunkpoint's own threads never call MPI. */
    int provided, rank, world_size;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &world_size);

    ckpt_comm comm = CKPT_COMM_INIT;
    comm.rank = (uint32_t)rank;
    comm.world_size = (uint32_t)world_size;
    comm.all_gather = all_gather;
    comm.arg = &world;
    int rc = work(&comm, argv[2], strcmp(argv[1], "save") == 0);
    MPI_Finalize();
    return rc == CKPT_OK ? 0 : 1;
}
