/* The calls that the benchmark times, flattened so that engine.py can make them through ctypes. */
#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>
#include <stdlib.h>

struct tensors {
    size_t count;
    const char **names;
    const char **dtypes;
    const uint32_t *ndims;
    const int64_t **shapes;
    void **data;
};

int bench_open(ckpt_store **store, ckpt_run **run, const char *address, const char *name,
               bool compress, bool ranked);
int bench_save(ckpt_run *run, int64_t step, const struct tensors *tensors, double loss,
               bool blocking);
int bench_load(const char *address, const char *checkpoint_address, const struct tensors *tensors);
int bench_list(size_t *count, ckpt_store *store, const char *run);
int bench_resolve(int64_t *step, ckpt_store *store, const char *address);

static int describe(ckpt_piece **pieces, const struct tensors *tensors)
{
    *pieces = calloc(tensors->count, sizeof **pieces);
    if (!*pieces)
        return ckpt_error_set(CKPT_ENOMEM, "no memory for %zu pieces", tensors->count);
    for (size_t i = 0; i < tensors->count; i++)
        (*pieces)[i] = (ckpt_piece){
            .struct_size = sizeof(ckpt_piece),
            .name = tensors->names[i],
            .dtype = ckpt_dtype_parse(tensors->dtypes[i]),
            .ndim = tensors->ndims[i],
            .shape = tensors->shapes[i],
            .data = tensors->data[i],
        };
    return CKPT_OK;
}

/* A ranked run has a best rule, and a second rule that keeps every step all the same. */
int bench_open(ckpt_store **store, ckpt_run **run, const char *address, const char *name,
               bool compress, bool ranked)
{
    static const ckpt_rule rules[] = {
        {sizeof(ckpt_rule), .kind = CKPT_KEEP_LOWEST, .count = 3, .metric = "loss"},
        {sizeof(ckpt_rule), .kind = CKPT_KEEP_EVERY, .count = 1},
    };
    ckpt_store_options store_options = CKPT_STORE_OPTIONS_INIT;
    store_options.flags = compress ? 0 : CKPT_STORE_NO_COMPRESSION;
    ckpt_run_options run_options = CKPT_RUN_OPTIONS_INIT;
    run_options.rules = rules;
    run_options.rule_count = ranked ? sizeof rules / sizeof *rules : 0;

    int rc = ckpt_store_open(store, address, &store_options);
    return rc == CKPT_OK ? ckpt_run_open(run, *store, name, &run_options) : rc;
}

int bench_save(ckpt_run *run, int64_t step, const struct tensors *tensors, double loss,
               bool blocking)
{
    ckpt_save_options options = CKPT_SAVE_OPTIONS_INIT;
    options.flags = blocking ? CKPT_SAVE_BLOCKING : 0;
    options.metrics = (ckpt_metric[]){{"loss", loss}, {"accuracy", 1 - loss}};
    options.metric_count = 2;

    ckpt_piece *pieces;
    ckpt_save *save = NULL;
    int rc = describe(&pieces, tensors);
    if (rc == CKPT_OK)
        rc = ckpt_save_begin(&save, run, step, &options);
    if (rc == CKPT_OK)
        rc = ckpt_save_add(save, pieces, tensors->count);
    if (rc == CKPT_OK)
        rc = ckpt_save_submit(NULL, save);
    else
        ckpt_save_discard(save);
    free(pieces);
    return rc == CKPT_OK && blocking ? ckpt_run_wait(run, CKPT_FOREVER) : rc;
}

/* From opening the store to closing it, as a job that has just started would. */
int bench_load(const char *address, const char *checkpoint_address, const struct tensors *tensors)
{
    ckpt_piece *pieces;
    ckpt_store *store = NULL;
    ckpt_checkpoint *checkpoint = NULL;
    int rc = describe(&pieces, tensors);
    if (rc == CKPT_OK)
        rc = ckpt_store_open(&store, address, NULL);
    if (rc == CKPT_OK)
        rc = ckpt_checkpoint_open(&checkpoint, store, checkpoint_address);
    if (rc == CKPT_OK)
        rc = ckpt_checkpoint_load(checkpoint, pieces, tensors->count);
    ckpt_checkpoint_close(checkpoint);
    ckpt_store_close(store);
    free(pieces);
    return rc;
}

int bench_list(size_t *count, ckpt_store *store, const char *run)
{
    ckpt_list *list;
    int rc = ckpt_store_list(&list, store, run, 0);
    if (rc == CKPT_OK)
        *count = ckpt_list_count(list);
    ckpt_list_free(list);
    return rc;
}

int bench_resolve(int64_t *step, ckpt_store *store, const char *address)
{
    ckpt_list *list;
    int rc = ckpt_store_resolve(&list, store, address, 0);
    if (rc == CKPT_OK)
        *step = ckpt_list_get(list, 0)->step;
    ckpt_list_free(list);
    return rc;
}
