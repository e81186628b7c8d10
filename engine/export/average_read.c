/* ckpt_average: the means of average.h, for a program that writes a format itself. */
#include "engine/export/average.h"
#include "engine/export/base.h"
#include "engine/export/nans.h"
#include "engine/export/options.h"
#include "engine/load/checkpoint.h"
#include "engine/store/store.h"
#include "engine/tensor/entry.h"

#include <chunkpoint/bindings.h>
#include <stdlib.h>
#include <string.h>

struct ckpt_average {
    ckpt_export_options options;
    struct export_request request;
    struct export_bases bases;
    struct export_tensors tensors; /* sorted */
    struct arena arena;
};

static int compare_tensors(const void *a, const void *b)
{
    const struct export_tensor *x = a, *y = b;
    return entry_compare(x->entry, y->entry);
}

static int plan(ckpt_op *op, void *arg)
{
    ckpt_average *average = arg;
    average->request.op = op;
    TRY(export_request_read(&average->request));
    TRY(export_select(&average->tensors, &average->request, &average->arena));
    TRY(export_bases_fill(&average->tensors, &average->request, &average->arena));
    TRY(average_plan(&average->tensors, &average->request, &average->arena));
    export_warn_of_nan(&average->tensors, &average->request);
    VEC_SORT(&average->tensors, compare_tensors);
    return CKPT_OK;
}

static void release_nothing(void *arg)
{
    (void)arg;
}

int ckpt_average_open(ckpt_op **op, ckpt_average **average, ckpt_checkpoint *checkpoint,
                      const ckpt_export_options *options)
{
    REQUIRE(op);
    REQUIRE(average);
    *op = NULL;
    *average = NULL;
    TRY(checkpoint_check(checkpoint));
    ckpt_average *made = mem_alloc(1, sizeof *made);
    if (!made)
        return CKPT_ENOMEM;
    made->request =
        (struct export_request){checkpoint_retain(checkpoint), &made->options, .is_one_file = true,
                                .is_whole_state = true, .bases = &made->bases};
    int rc = export_options_keep(&made->options, &made->arena, options);
    made->options.flags &= CKPT_EXPORT_WITH_BASE;
    made->options.format = CKPT_FORMAT_SAFETENSORS;
    made->options.dtype = CKPT_DTYPE_NONE;
    made->options.strip = NULL;
    if (rc == CKPT_OK)
        rc = op_start(op, plan, release_nothing, made);
    if (rc == CKPT_OK)
        *average = made;
    else
        ckpt_average_close(made);
    return rc;
}

static const struct export_tensor *find_blended(const ckpt_average *average, const char *name,
                                                int32_t rank)
{
    if (!average || !name || average->tensors.count == 0)
        return NULL;
    struct export_tensor key = {.entry = &(ckpt_entry){.name = name, .rank = rank}};
    const struct export_tensor *found =
        bsearch(&key, average->tensors.items, average->tensors.count, sizeof key, compare_tensors);
    return found && found->blend ? found : NULL;
}

unsigned ckpt_average_has(const ckpt_average *average, const char *name, int32_t rank)
{
    return find_blended(average, name, rank) != NULL;
}

struct mean_read {
    const struct export_tensor *tensor;
    ckpt_dtype dtype;
    uint8_t *out;
    unsigned threads;
};

static int copy_out(void *out, uint64_t offset, void *bytes, size_t size)
{
    memcpy((uint8_t *)out + offset, bytes, size);
    return CKPT_OK;
}

static int read_mean(ckpt_op *op, void *arg)
{
    const struct mean_read *read = arg;
    struct blender blender = {op, read->threads, {0}};
    uint64_t count = export_tensor_count(read->tensor);
    uint64_t most = BLEND_WINDOW_BYTES / blend_sum_bytes(read->dtype);
    int rc = CKPT_OK;
    for (uint64_t first = 0; first < count && rc == CKPT_OK; first += most) {
        struct blend_output output = {
            read->tensor->blend, first,    min_u64(most, count - first),
            read->dtype,         copy_out, read->out + first * ckpt_dtype_bits(read->dtype) / 8};
        rc = blender_run(&blender, &output, 1);
    }
    blender_free(&blender);
    return rc;
}

int ckpt_average_read(ckpt_op **op, void *out, ckpt_dtype dtype, const ckpt_average *average,
                      const char *name, int32_t rank)
{
    REQUIRE(op);
    *op = NULL;
    REQUIRE(out);
    const struct export_tensor *tensor = find_blended(average, name, rank);
    if (!tensor || blend_sum_bytes(dtype) != blend_sum_bytes(tensor->entry->dtype))
        return fail(CKPT_EINVAL, "the average has no such tensor in that dtype");
    struct mean_read *read = mem_alloc(1, sizeof *read);
    if (!read)
        return CKPT_ENOMEM;
    *read = (struct mean_read){tensor, dtype, out,
                               store_threads(checkpoint_store(average->request.checkpoint))};
    return op_start(op, read_mean, mem_free, read);
}

void ckpt_average_close(ckpt_average *average)
{
    if (!average)
        return;
    VEC_FREE(&average->tensors);
    export_request_free(&average->request);
    export_bases_close(&average->bases);
    export_options_release(&average->options);
    ckpt_checkpoint_close(average->request.checkpoint);
    arena_free(&average->arena);
    mem_free(average);
}
