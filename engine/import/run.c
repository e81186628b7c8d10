/* Importing a trainer's output folder as a run, one step's folder after another. */
#include "base/table.h"
#include "engine/files/local.h"
#include "engine/formats/trainer_state.h"
#include "engine/import/folder.h"
#include "engine/import/import.h"
#include "engine/save/save.h"
#include "engine/store/store.h"
#include "engine/weights/pytorch_scan.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

enum {
    MOST_STATE_BYTES = 256000000
};

struct step_folder {
    const char *name;
    int64_t step;
};

struct run_job {
    ckpt_import handle;
    ckpt_store *store;
    const char *source, *run; /* `source` has no final slash */
    ckpt_import_options options;
    ckpt_save_options save;
    ckpt_op *op;
    struct source_options source_options;
    VEC(struct step_folder) folders;
    struct file_source *current, *previous; /* the last one that was whole */
    struct metric_list metrics;
    ckpt_table *report;
    size_t skipped;
    struct arena arena;
};

/* ---- Finding the folders ---- */

/* Names in the source; those of folders end in a slash. Only the top of a local one is read, so
 * that a fault in one step's folder does not hide the others. */
static int list_local(struct path_list *names, struct run_job *job)
{
    char *path;
    TRY(local_path(&path, &job->arena, job->source));
    struct stat store = {0}, status;
    if (stat(path, &status) == 0 && !S_ISDIR(status.st_mode))
        return fail(CKPT_EINVAL, "%s is no folder", job->source);
    int rc = local_list(names, &job->arena, AT_FDCWD, *path ? path : "/");
    if (rc != CKPT_OK)
        return fail_within(rc, "%s", job->source);
    stat(job->source_options.store, &store);
    size_t kept = 0;
    VEC_EACH (name, names) {
        const char *folder = arena_format(&job->arena, "%s/%s/", path, *name);
        if (!folder)
            return CKPT_ENOMEM;
        bool is_folder = stat(folder, &status) == 0;
        if (!is_folder || status.st_dev != store.st_dev || status.st_ino != store.st_ino)
            names->items[kept++] = is_folder ? folder + strlen(path) + 1 : *name;
    }
    names->count = kept;
    return CKPT_OK;
}

static int list_remote(struct path_list *names, struct run_job *job)
{
    const char *folder = arena_format(&job->arena, "%s/", job->source), *last = NULL;
    TRY(folder ? source_open(&job->current, folder, &job->source_options) : CKPT_ENOMEM);
    VEC_EACH (file, &source_list(job->current)->files) {
        size_t size = strcspn(file->path, "/");
        size += file->path[size] == '/';
        if (last && strlen(last) == size && memcmp(last, file->path, size) == 0)
            continue;
        last = arena_format(&job->arena, "%.*s", (int)size, file->path);
        TRY(last ? VEC_PUSH(names, last) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

static int compare_folders(const void *a, const void *b)
{
    const struct step_folder *x = a, *y = b;
    return x->step != y->step ? COMPARE(x->step, y->step) : strcmp(x->name, y->name);
}

static int choose_folders(struct run_job *job, const struct path_list *names)
{
    const char *first_other = NULL;
    VEC_EACH (listed, names) {
        size_t size = strcspn(*listed, "/");
        struct step_folder folder = {arena_format(&job->arena, "%.*s", (int)size, *listed), -1};
        if (!folder.name)
            return CKPT_ENOMEM;
        if ((*listed)[size] == '/')
            folder.step = import_folder_step(folder.name);
        if (folder.step >= 0)
            TRY(VEC_PUSH(&job->folders, folder));
        else if (!first_other)
            first_other = folder.name;
    }
    if (job->folders.count == 0)
        return fail(CKPT_EINVAL, "%s has no folders named like checkpoint-500 or global_step500",
                    job->source);
    size_t others = names->count - job->folders.count;
    if (others == 1)
        store_warn(job->store, "left out %s/%s: it is in no step's folder", job->source,
                   first_other);
    else if (others > 1)
        store_warn(job->store, "left out %s/%s and %zu more: they are in no step's folder",
                   job->source, first_other, others - 1);
    VEC_SORT(&job->folders, compare_folders);
    return CKPT_OK;
}

static int find_folders(struct run_job *job)
{
    struct path_list names = {0};
    int rc = local_is_address(job->source) ? list_local(&names, job) : list_remote(&names, job);
    if (rc == CKPT_OK)
        rc = choose_folders(job, &names);
    VEC_FREE(&names);
    return rc;
}

/* ---- One folder ---- */

static int read_metrics(struct run_job *job, int64_t step)
{
    const struct source_file *file;
    job->metrics.count = 0;
    TRY(source_find(&file, job->current, TRAINER_STATE_FILE));
    if (!file)
        return CKPT_OK;
    if (file->size > MOST_STATE_BYTES)
        return fail(CKPT_ELIMIT, TRAINER_STATE_FILE " is past the limit of 256 MB");
    char *text = mem_resize(NULL, file->size + 1);
    int rc =
        text ? source_read(file, 0, text, file->size, job->source_options.cancel) : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        rc = trainer_state_metrics(&job->metrics, &job->arena, text, file->size, step);
    mem_free(text);
    return rc == CKPT_OK ? rc : fail_within(rc, TRAINER_STATE_FILE);
}

static int resolve_step(ckpt_list **list, struct run_job *job, int64_t step)
{
    const char *address = arena_format(&job->arena, "%s@%" PRId64, job->run, step);
    return address ? ckpt_store_resolve(list, job->store, address, CKPT_LIST_REMOVED) : CKPT_ENOMEM;
}

static int compare_with_step(struct run_job *job, const ckpt_info *info, const char *folder)
{
    const char *address = arena_format(&job->arena, "%s@%s", info->run, info->id);
    ckpt_checkpoint *stored;
    TRY(address ? ckpt_checkpoint_open(&stored, job->store, address) : CKPT_ENOMEM);
    int rc = import_compare(job->op, stored, folder, &job->options);
    ckpt_checkpoint_close(stored);
    return rc;
}

/* Whoever is told that a folder is in the store may delete it, so every byte is compared. */
static int confirm_present(struct run_job *job, const ckpt_info *info, const char *folder)
{
    int rc =
        info->state == CKPT_STATE_DAMAGED ? CKPT_ECORRUPT : compare_with_step(job, info, folder);
    if (rc == CKPT_ECORRUPT)
        return fail(CKPT_EEXISTS, "%s@%" PRId64 " is damaged: overwrite it", info->run, info->step);
    if (rc == CKPT_EEXISTS)
        error_prefix("%s@%" PRId64 " holds other files: overwrite it, or choose another run",
                     info->run, info->step);
    return rc;
}

static int open_whole(const char **address, struct run_job *job, const struct step_folder *folder)
{
    if (import_folder_is_draft(folder->name))
        return fail(CKPT_EINVAL, "its save did not finish");
    if (folder != job->folders.items && folder[-1].step == folder->step)
        return fail(CKPT_EEXISTS, "%s has the same step", folder[-1].name);
    *address = arena_format(&job->arena, "%s/%s/", job->source, folder->name);
    TRY(*address ? source_open(&job->current, *address, &job->source_options) : CKPT_ENOMEM);
    bool is_last = folder == &job->folders.items[job->folders.count - 1];
    TRY(import_folder_check(job->current, is_last ? job->previous : NULL,
                            job->source_options.cancel));
    return read_metrics(job, folder->step);
}

/* `stored` gets the step's checkpoint, whether it is new or not. */
static int import_folder(ckpt_list **stored, const char **action, struct run_job *job,
                         const struct step_folder *folder)
{
    const char *address;
    TRY(open_whole(&address, job, folder));
    source_close(job->previous);
    job->previous = job->current;
    job->current = NULL;

    int rc = job->save.flags & CKPT_SAVE_OVERWRITE ? CKPT_ENOTFOUND
                                                   : resolve_step(stored, job, folder->step);
    if (rc == CKPT_OK) {
        const ckpt_info *info = ckpt_list_get(*stored, 0);
        bool removed = info->state == CKPT_STATE_REMOVED;
        *action = removed ? "removed" : "present";
        return removed ? CKPT_OK : confirm_present(job, info, address);
    }
    if (rc != CKPT_ENOTFOUND)
        return rc;
    job->save.metrics = job->metrics.items;
    job->save.metric_count = job->metrics.count;
    TRY(import_inline(job->op, job->store, address, job->run, folder->step, &job->options));
    *action = "imported";
    return resolve_step(stored, job, folder->step);
}

/* ---- All of them ---- */

/* As opposed to what would go wrong for every folder, such as a full disk. */
static bool is_folders_fault(int rc)
{
    return rc == CKPT_EINVAL || rc == CKPT_ENOTFOUND || rc == CKPT_EEXISTS ||
           rc == CKPT_ECONFLICT || rc == CKPT_ELIMIT || rc == CKPT_EUNSUPPORTED;
}

static int add_row(struct run_job *job, const struct step_folder *folder, const char *action,
                   const ckpt_info *info)
{
    ckpt_table *report = job->report;
    table_add_text(report, folder->name);
    table_add_integer(report, folder->step);
    table_add_text(report, action);
    table_add_text(report, info ? info->id : NULL);
    table_add_integer(report, info ? (int64_t)info->logical_bytes : 0);
    table_add_integer(report, info ? (int64_t)info->new_bytes : 0);
    table_add_text(report, info ? NULL : ckpt_error_message());
    job->skipped += !info;
    return table_status(report);
}

static int visit_folder(struct run_job *job, const struct step_folder *folder)
{
    ckpt_list *stored = NULL;
    const char *action = NULL;
    source_close(job->current);
    job->current = NULL;
    int rc = import_folder(&stored, &action, job, folder);
    const ckpt_info *info = rc == CKPT_OK ? ckpt_list_get(stored, 0) : NULL;
    if (info && info->state == CKPT_STATE_REMOVED)
        store_warn(
            job->store,
            "%s@%" PRId64
            " has been removed, by the run's rules or by hand, so the store does not hold %s",
            info->run, info->step, folder->name);
    if (info || is_folders_fault(rc))
        rc = add_row(job, folder, info ? action : "skipped", info);
    ckpt_list_free(stored);
    return rc;
}

static void work_for(struct run_job *job, ckpt_op *op)
{
    job->op = op;
    job->source_options = (struct source_options){
        store_address(job->store), true, &op_meter(op)->cancel, job->store->options.timeout_ms};
}

/* A remote source has been listed whole by now. A folder's own fault waits for its turn. */
static int look_into(struct run_job *job, const struct step_folder *folder)
{
    const char *address = arena_format(&job->arena, "%s/%s/", job->source, folder->name);
    if (!address)
        return CKPT_ENOMEM;
    struct file_source *names;
    int rc = job->current
                 ? source_open_names(&names, job->current, address + strlen(job->source) + 1)
                 : source_open(&names, address, &job->source_options);
    if (rc != CKPT_OK)
        return rc == CKPT_ENOMEM || rc == CKPT_ECANCELED ? rc : CKPT_OK;
    rc = pytorch_scan_expect(&job->handle.has_pickles, names);
    source_close(names);
    return rc;
}

static int look(ckpt_op *op, void *arg)
{
    struct run_job *job = arg;
    work_for(job, op);
    TRY(storage_check_writable(job->store->storage));
    TRY(find_folders(job));
    if (job->options.flags & CKPT_IMPORT_RAW)
        return CKPT_OK;
    VEC_EACH (folder, &job->folders)
        if (!job->handle.has_pickles && !import_folder_is_draft(folder->name))
            TRY(look_into(job, folder));
    return CKPT_OK;
}

static int import_all(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"folder",        "step",      "action", "id",
                                          "logical_bytes", "new_bytes", "problem"};
    struct run_job *job = arg;
    work_for(job, op);
    TRY(op_new_report(&job->report, op, columns, COUNT_OF(columns)));
    TRY(storage_check_writable(job->store->storage));
    if (!job->handle.has_looked)
        TRY(find_folders(job));
    VEC_EACH (folder, &job->folders) {
        TRY(cancel_check(job->source_options.cancel));
        TRY(visit_folder(job, folder));
    }
    return job->skipped ? fail(CKPT_EINCOMPLETE, "skipped %zu of the %zu folders in %s",
                               job->skipped, job->folders.count, job->source)
                        : CKPT_OK;
}

static void free_job(void *arg)
{
    struct run_job *job = arg;
    source_close(job->current);
    source_close(job->previous);
    ckpt_store_close(job->store);
    VEC_FREE(&job->folders);
    VEC_FREE(&job->metrics);
    arena_free(&job->arena);
    mem_free(job);
}

static int describe(struct run_job *job, const char *source, const char *run,
                    const ckpt_import_options *given)
{
    ckpt_save *trial;
    TRY(options_copy(&job->options, sizeof job->options, given, "ckpt_import_options"));
    TRY(flags_check(job->options.flags, CKPT_IMPORT_RAW));
    TRY(options_copy(&job->save, sizeof job->save, job->options.save, "ckpt_save_options"));
    job->options.struct_size = sizeof job->options;
    job->options.save = &job->save;
    job->save.struct_size = sizeof job->save;
    if (job->save.metric_count || job->save.tag_count)
        return fail(CKPT_EINVAL, "metrics and tags are for one checkpoint, not for a whole run");
    /* A bad name or bad metadata is no folder's fault. */
    TRY(save_begin_import(&trial, job->store, run, 0, &job->save));
    ckpt_save_discard(trial);

    size_t size = strlen(source);
    while (size > 0 && source[size - 1] == '/')
        size--;
    job->source = arena_format(&job->arena, "%.*s", (int)size, source);
    job->run = run;
    const char **texts[] = {&job->run, &job->save.metadata, &job->save.base};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (*texts[i] && !(*texts[i] = arena_strdup(&job->arena, *texts[i])))
            return CKPT_ENOMEM;
    return job->source ? CKPT_OK : CKPT_ENOMEM;
}

int ckpt_import_begin_run(ckpt_import **import, ckpt_store *store, const char *source,
                          const char *run, const ckpt_import_options *options)
{
    REQUIRE(import);
    *import = NULL;
    TRY(store_check(store));
    if (!source || !*source)
        return fail(CKPT_EINVAL, "no folder was named");
    struct run_job *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    job->store = store_retain(store);
    job->handle = (ckpt_import){.look = look, .run = import_all, .free = free_job};
    return import_hand_over(import, &job->handle, describe(job, source, run, options));
}

int ckpt_store_import_run(ckpt_op **op, ckpt_store *store, const char *source, const char *run,
                          const ckpt_import_options *options)
{
    REQUIRE(op);
    *op = NULL;
    ckpt_import *import;
    TRY(ckpt_import_begin_run(&import, store, source, run, options));
    return ckpt_import_submit(op, import);
}
