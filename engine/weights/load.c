/* Loading from safetensors in place. Each piece is cut into slices of its file, neighbouring slices
 * are merged into reads, and the reads run in parallel, straight into the piece where they can. */
#include "base/pool.h"
#include "engine/pipeline/plan.h"
#include "engine/store/store.h"
#include "engine/tensor/view.h"
#include "engine/weights/weights.h"

#include <chunkpoint/bindings.h>
#include <string.h>

enum {
    SLICE_BYTES = 8 << 20,
    LARGEST_GAP = 64 << 10,         /* between slices that one read covers */
    LOCAL_MERGED_BYTES = 256 << 10, /* beyond this, a second read costs less than a copy */
    READERS = 12
};

struct target {
    const struct placed_tensor *stored;
    struct region region;
    struct view view;
};

/* Bytes of a tensor, of which a target wants the first, the last and maybe not all between. */
struct slice {
    const struct target *target;
    uint64_t position, size;
};

/* Slices that one read serves. */
struct range {
    const struct slice *first;
    size_t count;
    uint64_t start, end;
};

struct weights_job {
    ckpt_weights *weights;
    uint64_t *needed; /* how many bytes of each shard */
    VEC(struct target) targets;
    VEC(struct slice) slices;
    VEC(struct range) ranges;
    struct pages scratch[READERS];
    struct device_context device_context;
    struct to_device *to_device;
    struct meter *meter;
    struct arena arena;
};

static uint64_t offset_of(const struct slice *from)
{
    return from->target->stored->offset + from->position;
}

/* `walkers` must last as long as the result. */
static struct overlap intersect(struct walker walkers[2], const struct target *target,
                                uint64_t position, uint64_t size)
{
    const ckpt_entry *entry = &target->stored->entry;
    walker_init(&walkers[0], entry, &(struct region){.size = entry->size});
    walker_init(&walkers[1], entry, &target->region);
    return overlap_begin(&walkers[0], position, size, &walkers[1]);
}

static int cut_target(struct weights_job *job, const struct target *target)
{
    uint64_t end = target->region.extent ? target->stored->entry.size
                                         : target->region.start + target->region.size;
    for (uint64_t position = target->region.start; position < end; position += SLICE_BYTES) {
        struct walker walkers[2];
        struct overlap overlap =
            intersect(walkers, target, position, min_u64(SLICE_BYTES, end - position));
        if (!overlap_next(&overlap))
            continue;
        struct slice added = {target, overlap.from_local, overlap.size};
        while (overlap_next(&overlap))
            added.size = overlap.from_local + overlap.size - added.position;
        TRY(VEC_PUSH(&job->slices, added));
    }
    return CKPT_OK;
}

static int compare_slices(const void *a, const void *b)
{
    size_t x = ((const struct slice *)a)->target->stored->shard,
           y = ((const struct slice *)b)->target->stored->shard;
    return x != y ? COMPARE(x, y) : COMPARE(offset_of(a), offset_of(b));
}

static int plan_ranges(struct weights_job *job)
{
    bool remote = source_list(job->weights->scan.source)->is_remote;
    uint64_t most = remote ? SLICE_BYTES : LOCAL_MERGED_BYTES;
    VEC_EACH (target, &job->targets)
        TRY(cut_target(job, target));
    VEC_SORT(&job->slices, compare_slices);
    struct range *last = NULL;
    VEC_EACH (slice, &job->slices) {
        uint64_t start = offset_of(slice), end = start + slice->size;
        if (!last || last->first->target->stored->shard != slice->target->stored->shard ||
            start > last->end + LARGEST_GAP || end - last->start > most) {
            TRY(VEC_PUSH(&job->ranges, (struct range){.first = slice, .start = start}));
            last = &job->ranges.items[job->ranges.count - 1];
        }
        last->count++;
        last->end = max_u64(last->end, end);
    }
    VEC_EACH (range, &job->ranges)
        job->needed[range->first->target->stored->shard] += range->end - range->start;
    return CKPT_OK;
}

/* The rest of such a file costs little, and buys a checksum and a copy for next time. */
static int download_most_needed(ckpt_op *op, void *arg)
{
    struct weights_job *job = arg;
    const ckpt_weights *weights = job->weights;
    struct meter *meter = op_meter(op);
    const struct source_file **files =
        arena_alloc(&job->arena, weights->shards.count, sizeof(void *));
    size_t count = 0;
    if (!files)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < weights->shards.count; i++)
        if (job->needed[i] >= weights->shards.items[i]->size / 4 * 3)
            files[count++] = weights->shards.items[i];
    return source_download(
        files, count,
        &(struct source_meter){&meter->done_bytes, &meter->total_bytes, &meter->cancel});
}

static int deliver_slice(struct weights_job *job, const struct slice *from, const uint8_t *bytes)
{
    struct walker walkers[2];
    struct overlap overlap = intersect(walkers, from->target, from->position, from->size);
    return deliver_overlap(job->to_device, &from->target->view, &overlap, bytes, from->position,
                           job->meter);
}

static int read_range(void *arg, unsigned worker, size_t index)
{
    struct weights_job *job = arg;
    const struct range *span = &job->ranges.items[index];
    const struct target *target = span->first->target;
    size_t size = span->end - span->start;
    uint8_t *direct = span->count == 1 && !target->region.extent
                          ? view_direct(&target->view, span->first->position - target->region.start)
                          : NULL;
    if (!direct)
        TRY(pages_reserve(&job->scratch[worker], size));
    uint8_t *bytes = direct ? direct : job->scratch[worker].data;
    TRY(source_read(job->weights->shards.items[target->stored->shard], span->start, bytes, size,
                    &job->meter->cancel));
    job->meter->read_bytes += size;
    job->meter->done_bytes += direct ? size : 0;
    for (const struct slice *slice = span->first; !direct && slice < span->first + span->count;
         slice++)
        TRY(deliver_slice(job, slice, bytes + (offset_of(slice) - span->start)));
    return CKPT_OK;
}

static int confirm_shard(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct weights_job *job = arg;
    const struct source_file *file = job->weights->shards.items[index];
    return job->needed[index] ? source_confirm(file, &job->meter->cancel) : CKPT_OK;
}

static int fill_targets(ckpt_op *op, void *arg)
{
    struct weights_job *job = arg;
    job->meter = op_meter(op);
    VEC_EACH (target, &job->targets)
        job->meter->total_bytes += target->region.size;
    TRY(plan_ranges(job));
    TRY(download_most_needed(op, job));
    TRY(to_device_finish(job->to_device,
                         parallel_for(job->ranges.count, READERS, read_range, job)));
    return parallel_for(job->weights->shards.count, READERS, confirm_shard, job);
}

static void free_job(void *arg)
{
    struct weights_job *job = arg;
    for (size_t i = 0; i < COUNT_OF(job->scratch); i++)
        pages_free(&job->scratch[i]);
    VEC_FREE(&job->targets);
    VEC_FREE(&job->slices);
    VEC_FREE(&job->ranges);
    arena_free(&job->arena);
    to_device_shelve(job->to_device, &job->weights->shelf);
    ckpt_weights_close(job->weights);
    mem_free(job);
}

static int new_job(struct weights_job **out, ckpt_op **op, ckpt_weights *weights)
{
    REQUIRE(op);
    *op = NULL;
    REQUIRE(weights);
    TRY(fork_check(weights->owner));
    struct weights_job *job = *out = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    weights->references++;
    job->weights = weights;
    job->needed = arena_alloc(&job->arena, weights->shards.count, sizeof *job->needed);
    if (job->needed)
        return CKPT_OK;
    free_job(job);
    return CKPT_ENOMEM;
}

static int start_job(ckpt_op **op, struct weights_job *job, int (*work)(ckpt_op *, void *), int rc)
{
    if (rc == CKPT_OK)
        return op_start(op, work, free_job, job);
    free_job(job);
    return rc;
}

static int find_tensor(const struct placed_tensor **tensor, const ckpt_weights *weights,
                       const char *name)
{
    *tensor = (const struct placed_tensor *)ckpt_weights_find(weights, name);
    return *tensor ? CKPT_OK
                   : fail(CKPT_ENOTFOUND, "%s has no tensor \"%s\"", weights->address,
                          name ? name : "");
}

static int add_targets(struct weights_job *job, const ckpt_piece *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        ckpt_piece piece;
        struct target added;
        TRY(piece_read(&piece, pieces, i));
        if (piece.kind != CKPT_TENSOR || (piece.flags & CKPT_PIECE_PER_RANK))
            return fail(CKPT_ENOTFOUND,
                        "\"%s\": safetensors hold no blobs, files or per-rank entries", piece.name);
        TRY(find_tensor(&added.stored, job->weights, piece.name));
        int rc = view_of_destination(&added.view, &added.region, &added.stored->entry, &piece,
                                     &job->arena);
        if (rc == CKPT_OK)
            rc = device_context_admit(&job->device_context, &added.view, piece.device_stream);
        if (rc != CKPT_OK)
            return fail_within(rc, "%s", entry_label(&added.stored->entry).text);
        if (added.region.size > 0)
            TRY(VEC_PUSH(&job->targets, added));
    }
    return to_device_begin(&job->to_device, &job->weights->shelf, &job->device_context,
                           DEFAULT_TIMEOUT_MS);
}

int ckpt_weights_load(ckpt_op **op, ckpt_weights *weights, const ckpt_piece *pieces, size_t count)
{
    struct weights_job *job;
    TRY(new_job(&job, op, weights));
    return start_job(op, job, fill_targets, add_targets(job, pieces, count));
}

static int add_names(struct weights_job *job, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct placed_tensor *tensor;
        REQUIRE(names);
        TRY(find_tensor(&tensor, job->weights, names[i]));
        job->needed[tensor->shard] += tensor->entry.size;
    }
    return CKPT_OK;
}

int ckpt_weights_prefetch(ckpt_op **op, ckpt_weights *weights, const char *const *names,
                          size_t count)
{
    struct weights_job *job;
    TRY(new_job(&job, op, weights));
    return start_job(op, job, download_most_needed, add_names(job, names, count));
}
