/* Export: a load whose pieces are streamed into the files of a destination. */
#include "base/table.h"
#include "engine/export/file_endings.h"
#include "engine/export/plan.h"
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
    struct export_plan plan;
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

/* The pieces that one load fills. */
struct window {
    VEC(ckpt_piece) pieces;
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
    const ckpt_dtype steps[] = {target->part->via, target->part->held, target->part->dtype};
    ckpt_dtype dtype = target->part->entry->dtype;
    size_t in_size = ckpt_dtype_bits(dtype) / 8, count = size / in_size;
    void *cast = NULL;
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        if (!steps[i] || steps[i] == dtype)
            continue;
        void *next = mem_resize(NULL, count * ckpt_dtype_bits(steps[i]) / 8);
        if (next)
            cast_elements(next, steps[i], bytes, dtype, count);
        mem_free(cast);
        if (!(bytes = cast = next))
            return CKPT_ENOMEM;
        dtype = steps[i];
    }
    size_t out_size = ckpt_dtype_bits(dtype) / 8;
    int rc = write_at(target, offset / in_size * out_size, bytes, count * out_size);
    mem_free(cast);
    return rc;
}

static bool is_cast(const struct export_part *part)
{
    ckpt_dtype stored = part->entry->dtype;
    return part->dtype != stored || part->via || (part->held && part->held != stored);
}

static int inspect_checkpoint(struct export_job *job)
{
    struct export_request *request = &job->request;
    const ckpt_export_options *options = &job->options;
    request->merged = path_has_ending(request->destination, ".safetensors");
    TRY(tensor_source_read_layout(&request->layout, &job->arena, request->checkpoint, request->op));
    if (options->format != CKPT_FORMAT_SAFETENSORS || options->dtype ||
        (options->flags & CKPT_EXPORT_WITH_BASE))
        TRY(notes_read(&request->notes, request->checkpoint, request->op));
    return notes_choose(&request->view, &request->notes, checkpoint_store(request->checkpoint),
                        options, !request->merged);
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
    ckpt_piece piece = tensor_source_piece(next->entry);
    piece.flags = CKPT_PIECE_FLAT;
    piece.first = (int64_t)(next->first + first);
    piece.count = (int64_t)count;
    piece.stream = is_cast(next) ? cast_and_write_piece : write_piece;
    piece.stream_arg =
        arena_copy(&job->arena, &(struct target){job, next, first}, sizeof(struct target));
    load->stored_bytes += count * ckpt_dtype_bits(next->entry->dtype) / 8;
    return piece.stream_arg ? VEC_PUSH(&load->pieces, piece) : CKPT_ENOMEM;
}

/* A part that does not fit is split at a multiple of eight elements, which fills whole bytes. */
static int add_window(struct export_job *job, struct window *load, struct position *position)
{
    uint64_t room = min_u64(destination_window_bytes(job->destination), UINT64_MAX / 8);
    for (; position->part < job->plan.parts.count; position->part++, position->element = 0) {
        const struct export_part *next = &job->plan.parts.items[position->part];
        if (next->source != load->source)
            break;
        uint64_t bits = ckpt_dtype_bits(next->dtype);
        uint64_t left = next->count - position->element;
        uint64_t count = min_u64(left, room / bits * 8);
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
    struct tensor_source own = {.checkpoint = job->request.checkpoint};
    struct window load = {.source = job->plan.parts.items[position->part].source};
    int rc = add_window(job, &load, position);
    op_meter(op)->total_bytes -= load.stored_bytes; /* the load counts them again */
    if (rc == CKPT_OK)
        rc = tensor_source_load(load.source ? load.source : &own, load.pieces.items,
                                load.pieces.count, op);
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
        op_meter(op)->total_bytes += part->count * ckpt_dtype_bits(part->entry->dtype) / 8;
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

static int run_export(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"path", "bytes"};
    struct export_job *job = arg;
    struct export_plan *plan = &job->plan;
    ckpt_table *report;
    TRY(op_new_report(&report, op, columns, COUNT_OF(columns)));
    job->request.op = op;
    TRY(inspect_checkpoint(job));
    TRY(export_plan_make(plan));
    struct destination_options options = {
        .files = plan->files.items,
        .count = plan->files.count,
        .overwrite = job->options.flags & CKPT_EXPORT_OVERWRITE,
        .is_stale = export_plan_is_stale,
        .is_stale_arg = plan,
        .cancel = &op_meter(op)->cancel,
        .timeout_ms = checkpoint_store(job->request.checkpoint)->options.timeout_ms};
    TRY(destination_open(&job->destination, plan->request->destination, &options));
    TRY(write_files(job, op));
    TRY(destination_commit(job->destination));
    return fill_report(report, plan);
}

static void free_job(void *arg)
{
    struct export_job *job = arg;
    destination_close(job->destination);
    export_plan_free(&job->plan);
    layout_free(&job->request.layout);
    notes_free(&job->request.notes);
    ckpt_checkpoint_close(job->request.checkpoint);
    arena_free(&job->arena);
    mem_free(job);
}

static int check_options(const ckpt_export_options *options)
{
    TRY(flags_check(options->flags, CKPT_EXPORT_OVERWRITE | CKPT_EXPORT_WITH_BASE));
    if ((unsigned)options->format > CKPT_FORMAT_DCP)
        return fail(CKPT_EINVAL, "%u is not a format to export to", (unsigned)options->format);
    if (options->dtype)
        TRY(cast_check(options->dtype));
    for (size_t i = 0; i < options->only_count; i++)
        if (!options->only || !options->only[i])
            return fail(CKPT_EINVAL, "a prefix in `only` is NULL");
    return CKPT_OK;
}

static int keep_arguments(struct export_job *job, const char *destination,
                          const ckpt_export_options *given)
{
    ckpt_export_options *options = &job->options;
    TRY(options_copy(options, sizeof *options, given, "ckpt_export_options"));
    const char **only = arena_alloc(&job->arena, options->only_count, sizeof *only);
    job->request.destination = arena_strdup(&job->arena, destination);
    if (!only || !job->request.destination)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < options->only_count; i++) {
        only[i] = arena_strdup(&job->arena, options->only[i]);
        if (!only[i])
            return CKPT_ENOMEM;
    }
    options->only = only;
    if (!options->strip)
        return CKPT_OK;
    options->strip = arena_strdup(&job->arena, options->strip);
    return options->strip ? CKPT_OK : CKPT_ENOMEM;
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

int ckpt_export_choose(ckpt_export_format *format, ckpt_checkpoint *checkpoint,
                       const char *destination, const ckpt_export_options *options)
{
    REQUIRE(format);
    if (!checkpoint || !destination || !*destination)
        return fail(CKPT_EINVAL, "an export needs a checkpoint and a destination");
    TRY(store_check(checkpoint_store(checkpoint)));
    ckpt_export_options asked;
    TRY(options_copy(&asked, sizeof asked, options, "ckpt_export_options"));
    TRY(check_options(&asked));
    if (asked.flags & CKPT_EXPORT_WITH_BASE)
        TRY(export_bases_check(checkpoint));
    *format = asked.format;
    if (*format == CKPT_FORMAT_AUTO && asks_for_torch_file(checkpoint, destination))
        *format = CKPT_FORMAT_PT;
    return is_pytorchs(*format) ? file_endings_check(destination, *format) : CKPT_OK;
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
    int rc = keep_arguments(job, destination, options);
    if (rc != CKPT_OK) {
        free_job(job);
        return rc;
    }
    job->request.checkpoint = checkpoint_retain(checkpoint);
    job->request.options = &job->options;
    job->plan.request = &job->request;
    return op_start(op, run_export, free_job, job);
}
