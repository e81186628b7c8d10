/* Export: a load whose pieces are streamed into the files of a destination. */
#include "base/table.h"
#include "engine/export/file_endings.h"
#include "engine/export/nans.h"
#include "engine/export/options.h"
#include "engine/export/stale.h"
#include "engine/formats/cast.h"
#include "engine/load/checkpoint.h"
#include "engine/store/store.h"
#include "engine/weights/pytorch_files.h"

#include <chunkpoint/bindings.h>
#include <string.h>
#include <sys/stat.h>

struct export_job {
    ckpt_export_options options;
    struct export_request request;
    struct export_bases bases;
    struct export_plan plan;
    struct blender blender;
    struct file_destination *destination;
    struct arena arena;
};

struct target {
    struct export_job *job;
    const struct export_part *part;
    uint64_t first; /* the element of the part that the piece starts at */
};

/* How far the parts have been written. */
struct position {
    size_t part, text;
    uint64_t element;
};

/* The pieces that one load fills, or without a source the blends that are made together. */
struct window {
    VEC(ckpt_piece) pieces;
    VEC(struct blend_output) blends;
    const struct tensor_source *source;
    uint64_t stored_bytes;
};

static int write_at(const struct target *target, uint64_t offset, const void *bytes, size_t size)
{
    const struct destination_file *file = &target->job->plan.files.items[target->part->file];
    offset += target->part->offset + target->first * ckpt_dtype_bits(target->part->dtype) / 8;
    return destination_write(target->job->destination, file, offset, bytes, size);
}

static int write_piece(void *arg, uint64_t offset, void *bytes, size_t size)
{
    return write_at(arg, offset, bytes, size);
}

static int cast_and_write_piece(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct target *target = arg;
    const struct export_part *part = target->part;
    const ckpt_dtype route[] = {part->entry->dtype, part->via, part->held, part->dtype};
    size_t in_size = ckpt_dtype_bits(route[0]) / 8, out_size = ckpt_dtype_bits(part->dtype) / 8;
    size_t count = size / in_size;
    void *cast = mem_resize(NULL, count * out_size);
    if (!cast)
        return CKPT_ENOMEM;
    cast_through(cast, bytes, route, COUNT_OF(route), count);
    int rc = write_at(target, offset / in_size * out_size, cast, count * out_size);
    mem_free(cast);
    return rc;
}

static bool is_cast(const struct export_part *part)
{
    ckpt_dtype stored = part->entry->dtype;
    return part->dtype != stored || part->via || (part->held && part->held != stored);
}

static uint64_t stored_bytes(const struct export_part *part, uint64_t first, uint64_t count)
{
    return part->blend ? blend_stored_bytes(part->blend, first, count)
                       : count * ckpt_dtype_bits(part->entry->dtype) / 8;
}

static int write_texts(struct export_job *job, struct position *position, size_t last_file)
{
    for (; position->text < job->plan.texts.count; position->text++) {
        const struct export_text *text = &job->plan.texts.items[position->text];
        if (text->file > last_file)
            break;
        const struct destination_file *file = &job->plan.files.items[text->file];
        uint64_t length = text->size;
        size_t start = text->is_header ? sizeof length : 0;
        TRY(destination_write(job->destination, file, 0, &length, start));
        TRY(destination_write(job->destination, file, start, text->text, text->size));
    }
    return CKPT_OK;
}

static int add_elements(struct export_job *job, struct window *load, const struct export_part *next,
                        uint64_t first, uint64_t count)
{
    struct target *target =
        arena_copy(&job->arena, &(struct target){job, next, first}, sizeof *target);
    if (!target)
        return CKPT_ENOMEM;
    load->stored_bytes += stored_bytes(next, first, count);
    if (next->blend)
        return VEC_PUSH(&load->blends, (struct blend_output){next->blend, first, count, next->dtype,
                                                             write_piece, target});
    ckpt_piece piece = tensor_source_piece(next->entry);
    piece.flags = CKPT_PIECE_FLAT;
    piece.first = (int64_t)(next->first + first);
    piece.count = (int64_t)count;
    piece.stream = is_cast(next) ? cast_and_write_piece : write_piece;
    piece.stream_arg = target;
    return VEC_PUSH(&load->pieces, piece);
}

/* A part that does not fit is split at a multiple of eight elements, which fills whole bytes. */
static int add_window(struct export_job *job, struct window *load, struct position *position)
{
    uint64_t room = min_u64(destination_window_bytes(job->destination), UINT64_MAX / 8);
    uint64_t room_for_sums = BLEND_WINDOW_BYTES;
    for (; position->part < job->plan.parts.count; position->part++, position->element = 0) {
        const struct export_part *next = &job->plan.parts.items[position->part];
        if (next->source != load->source)
            break;
        uint64_t bits = ckpt_dtype_bits(next->dtype);
        uint64_t left = next->count - position->element;
        uint64_t count = min_u64(left, room / bits * 8);
        if (next->blend) {
            count = min_u64(count, room_for_sums / blend_sum_bytes(next->dtype));
            room_for_sums -= count * blend_sum_bytes(next->dtype);
        }
        TRY(write_texts(job, position, next->file));
        TRY(add_elements(job, load, next, position->element, count));
        position->element += count;
        room -= count * bits / 8;
        if (count < left)
            break;
    }
    return CKPT_OK;
}

static int write_window(struct export_job *job, ckpt_op *op, struct position *position)
{
    struct window load = {.source = job->plan.parts.items[position->part].source};
    int rc = add_window(job, &load, position);
    op_meter(op)->total_bytes -= load.stored_bytes; /* the load counts them again */
    if (rc == CKPT_OK)
        rc = load.source ? tensor_source_load(load.source, load.pieces.items, load.pieces.count, op)
                         : blender_run(&job->blender, load.blends.items, load.blends.count);
    VEC_FREE(&load.blends);
    VEC_FREE(&load.pieces);
    return rc;
}

static int compare_places(const void *a, const void *b)
{
    const struct export_part *x = a, *y = b;
    return x->file != y->file ? COMPARE(x->file, y->file) : COMPARE(x->offset, y->offset);
}

static int write_files(struct export_job *job, ckpt_op *op)
{
    struct position position = {0};
    VEC_SORT(&job->plan.parts, compare_places);
    VEC_EACH (part, &job->plan.parts)
        op_meter(op)->total_bytes += stored_bytes(part, 0, part->count);
    while (position.part < job->plan.parts.count)
        TRY(write_window(job, op, &position));
    return write_texts(job, &position, SIZE_MAX);
}

static int fill_report(ckpt_table *report, const struct export_plan *plan)
{
    const char *slash = *path_name(plan->request->destination) ? "/" : "";
    VEC_EACH (file, &plan->files) {
        if (file->is_folder)
            continue;
        char *path =
            mem_format("%s%s%s", plan->request->destination, *file->path ? slash : "", file->path);
        if (!path)
            return CKPT_ENOMEM;
        table_add_text(report, path);
        table_add_integer(report, (int64_t)file->size);
        mem_free(path);
    }
    return table_status(report);
}

/* Storage may refuse to finish an upload that met another request, and take only a new one. */
static int write_destination(struct export_job *job, ckpt_op *op,
                             const struct destination_options *options)
{
    enum {
        MOST_ATTEMPTS = 3
    };
    for (unsigned attempts = 1;; attempts++) {
        TRY(destination_open(&job->destination, job->plan.request->destination, options));
        TRY(write_files(job, op));
        int rc = destination_commit(job->destination);
        if (rc != CKPT_ECONFLICT || attempts == MOST_ATTEMPTS)
            return rc;
        destination_close(job->destination);
    }
}

static int run_export(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"path", "bytes"};
    struct export_job *job = arg;
    struct export_plan *plan = &job->plan;
    ckpt_table *report;
    TRY(op_new_report(&report, op, columns, COUNT_OF(columns)));
    job->request.op = op;
    job->blender =
        (struct blender){op, store_threads(checkpoint_store(job->request.checkpoint)), {0}};
    TRY(export_request_read(&job->request));
    TRY(export_plan_make(plan));
    struct destination_options options = {
        .files = plan->files.items,
        .count = plan->files.count,
        .overwrite = job->options.flags & CKPT_EXPORT_OVERWRITE,
        .is_stale = export_is_stale,
        .is_stale_arg = plan,
        .check_replace = base_files_check_replace,
        .check_replace_arg = &plan->base_files,
        .cancel = &op_meter(op)->cancel,
        .timeout_ms = checkpoint_store(job->request.checkpoint)->options.timeout_ms};
    TRY(write_destination(job, op, &options));
    base_files_warn_of_additions(&plan->base_files, checkpoint_store(job->request.checkpoint));
    return fill_report(report, plan);
}

static void free_job(void *arg)
{
    struct export_job *job = arg;
    destination_close(job->destination);
    export_plan_free(&job->plan);
    blender_free(&job->blender);
    export_request_free(&job->request);
    export_bases_close(&job->bases);
    export_options_release(&job->options);
    ckpt_checkpoint_close(job->request.checkpoint);
    arena_free(&job->arena);
    mem_free(job);
}

/* A checkpoint of files alone, such as a .pt file that was imported raw, comes back as it is. */
static bool asks_for_torch_file(const ckpt_checkpoint *checkpoint, const char *destination)
{
    struct stat status;
    if (!pytorch_file_has_ending(destination) ||
        (stat(destination, &status) == 0 && S_ISDIR(status.st_mode)))
        return false;
    bool has_files = false;
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        ckpt_kind kind = ckpt_checkpoint_entry(checkpoint, i)->kind;
        if (kind == CKPT_TENSOR)
            return true;
        has_files |= kind == CKPT_FILE;
    }
    return !has_files;
}

static bool is_pytorchs(ckpt_export_format format)
{
    return format == CKPT_FORMAT_PT || format == CKPT_FORMAT_DCP;
}

static int keep_bases(ckpt_op *op, void *arg)
{
    struct export_request *request = arg;
    request->op = op;
    return base_files_check_destination(request);
}

static void close_bases(void *arg)
{
    export_bases_close(((struct export_request *)arg)->bases);
}

/* What run_export sees to for the other formats. */
static int check_pytorchs(ckpt_checkpoint *checkpoint, const char *destination,
                          const ckpt_export_options *options)
{
    struct export_bases bases = {0};
    struct export_request request = {checkpoint, options, destination, .bases = &bases};
    ckpt_op *op;
    TRY(op_start(&op, keep_bases, close_bases, &request));
    int rc = ckpt_op_wait(op, CKPT_FOREVER);
    ckpt_op_close(op);
    if (rc == CKPT_OK && options->average_count == 0) /* ckpt_average_open warns for a mean */
        export_warn_of_stored_nan(checkpoint, options);
    return rc;
}

int ckpt_export_choose(ckpt_export_format *format, ckpt_checkpoint *checkpoint,
                       const char *destination, const ckpt_export_options *options)
{
    REQUIRE(format);
    if (!checkpoint || !destination || !*destination)
        return fail(CKPT_EINVAL, "an export needs a checkpoint and a destination");
    TRY(store_check(checkpoint_store(checkpoint)));
    ckpt_export_options asked;
    TRY(export_options_check(&asked, options));
    if ((asked.flags & CKPT_EXPORT_WITH_BASE) && !export_merges(&asked))
        TRY(export_bases_check(checkpoint));
    *format = asked.format;
    if (*format == CKPT_FORMAT_AUTO && asks_for_torch_file(checkpoint, destination))
        *format = CKPT_FORMAT_PT;
    if (export_merges(&asked) &&
        (path_has_ending(destination, ".safetensors") ||
         (*format != CKPT_FORMAT_AUTO && *format != CKPT_FORMAT_TRANSFORMERS)))
        return fail(CKPT_EINVAL, "an adapter is merged into a folder of the format transformers");
    if (!is_pytorchs(*format))
        return CKPT_OK;
    TRY(file_endings_check(destination, *format));
    return check_pytorchs(checkpoint, destination, &asked);
}

int ckpt_checkpoint_export(ckpt_op **op, ckpt_checkpoint *checkpoint, const char *destination,
                           const ckpt_export_options *options)
{
    REQUIRE(op);
    *op = NULL;
    ckpt_export_format format;
    TRY(ckpt_export_choose(&format, checkpoint, destination, options));
    if (is_pytorchs(format))
        return fail(CKPT_EPICKLED, "%s names a %s, which only the Python package writes",
                    destination, format == CKPT_FORMAT_PT ? "torch.save file" : "DCP folder");
    struct export_job *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    job->request.destination = arena_strdup(&job->arena, destination);
    int rc = job->request.destination ? export_options_keep(&job->options, &job->arena, options)
                                      : CKPT_ENOMEM;
    if (rc != CKPT_OK) {
        free_job(job);
        return rc;
    }
    job->request.checkpoint = checkpoint_retain(checkpoint);
    job->request.options = &job->options;
    job->request.is_one_file = path_has_ending(destination, ".safetensors");
    job->request.bases = &job->bases;
    job->plan.request = &job->request;
    return op_start(op, run_export, free_job, job);
}
