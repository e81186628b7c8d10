/* A destination among a backend's objects.
 *
 * Nothing is visible until every byte has been sent. Objects have no rename, so a commit then makes
 * them appear one by one: old weights go first, and the files that a loader starts from come last.
 * A crash in between leaves a model that is plainly incomplete, never a mix of two. */
#include "backends/key.h"
#include "base/map.h"
#include "base/pool.h"
#include "engine/files/destination.h"
#include "engine/files/draft.h"
#include "engine/files/objects.h"
#include "engine/files/uploader.h"

#include <string.h>

enum commit_phase {
    PHASE_OTHER_FILES,
    PHASE_WEIGHTS,
    PHASE_INDEXES,
    PHASE_COUNT
};

struct output {
    const char *key;
    struct pending_object *object; /* NULL for an empty folder, which objects cannot stand for */
    bool replaces;                 /* an object that stays until then */
    bool made;
};

struct remote_destination {
    struct destination_options options;
    struct storage *storage;
    struct uploader *uploads;
    const char *prefix;     /* of the keys */
    struct output *outputs; /* one for each file */
    struct map by_key, folders;
    struct path_list obsolete;
    enum commit_phase phase;
    bool committed;
    struct arena arena;
};

static enum commit_phase phase_of(const char *key)
{
    return path_is_index(key)         ? PHASE_INDEXES
           : path_is_safetensors(key) ? PHASE_WEIGHTS
                                      : PHASE_OTHER_FILES;
}

static int add_output(struct remote_destination *destination, size_t index)
{
    const struct destination_file *file = &destination->options.files[index];
    struct output *added = &destination->outputs[index];
    const char *key = added->key =
        arena_format(&destination->arena, "%s%s", destination->prefix, file->path);
    if (!key || file->is_folder)
        return key ? CKPT_OK : CKPT_ENOMEM;
    TRY(key_check(key));
    if (map_get(&destination->by_key, key, strlen(key)))
        return fail(CKPT_EINVAL, "%s/%s would be written twice: two things have that name",
                    storage_traits(destination->storage)->address, key);
    TRY(map_put(&destination->by_key, key, strlen(key), added));
    TRY(map_mark(&destination->folders, key, (size_t)path_folder_size(key)));
    return uploader_add(&added->object, destination->uploads, key, file->size);
}

static int refuse_existing(const struct remote_destination *destination, const char *key,
                           bool stale)
{
    return fail(CKPT_EEXISTS, "%s/%s already exists%s; use overwrite to replace it",
                storage_traits(destination->storage)->address, key,
                stale ? ", and would be taken for the exported weights" : "");
}

static int inspect(void *arg, const char *key, uint64_t size)
{
    (void)size;
    struct remote_destination *destination = arg;
    const struct destination_options *options = &destination->options;
    struct output *same = map_get(&destination->by_key, key, strlen(key));
    bool stale = false;
    if (!same && options->is_stale &&
        map_get(&destination->folders, key, (size_t)path_folder_size(key)))
        TRY(options->is_stale(&stale, options->is_stale_arg, key + strlen(destination->prefix)));
    if (!same && !stale)
        return CKPT_OK;
    if (!options->overwrite)
        return refuse_existing(destination, key, stale);
    if (same && (destination_is_lone_file(options) || phase_of(key) == PHASE_OTHER_FILES)) {
        same->replaces = true;
        return CKPT_OK;
    }
    const char *copy = arena_strdup(&destination->arena, key);
    return copy ? VEC_PUSH(&destination->obsolete, copy) : CKPT_ENOMEM;
}

static int check_obstacles(struct remote_destination *destination)
{
    const cancel_flag *cancel = destination->options.cancel;
    if (!destination_is_lone_file(&destination->options))
        return storage_list(destination->storage, destination->prefix, "", inspect, destination,
                            cancel);
    bool exists;
    TRY(objects_exists(&exists, NULL, destination->storage, destination->prefix, cancel));
    return exists ? inspect(destination, destination->prefix, 0) : CKPT_OK;
}

/* Nothing shows whether an unfinished upload is still being written, so only its age can tell. */
static int clear_uploads(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct remote_destination *destination = arg;
    const struct output *next = &destination->outputs[index];
    if (next->object && uploader_is_multipart(next->object))
        storage_clear_debris(destination->storage, next->key, DRAFT_ABANDONED_MS,
                             destination->options.cancel);
    return CKPT_OK;
}

int remote_destination_open(struct remote_destination **out, const char *address,
                            const struct destination_options *options)
{
    struct remote_destination *destination = *out = mem_alloc(1, sizeof *destination);
    if (!destination)
        return CKPT_ENOMEM;
    destination->options = *options;
    const char *name;
    TRY(objects_open_parent(&destination->storage, &name, &destination->arena, address,
                            options->timeout_ms));
    bool slash = *name && !destination_is_lone_file(options);
    destination->prefix = arena_format(&destination->arena, "%s%s", name, slash ? "/" : "");
    destination->outputs =
        arena_alloc(&destination->arena, options->count, sizeof *destination->outputs);
    if (!destination->prefix || !destination->outputs)
        return CKPT_ENOMEM;
    TRY(uploader_new(&destination->uploads, destination->storage, options->cancel));
    for (size_t i = 0; i < options->count; i++)
        TRY(add_output(destination, i));
    TRY(check_obstacles(destination));
    return parallel_for(options->count, storage_traits(destination->storage)->concurrency,
                        clear_uploads, destination);
}

int remote_destination_write(struct remote_destination *destination,
                             const struct destination_file *file, uint64_t offset,
                             const void *bytes, size_t size)
{
    const struct output *to = &destination->outputs[file - destination->options.files];
    return uploader_write(destination->uploads, to->object, offset, bytes, size);
}

/* Something may have taken the name since the check. A last look tells that on any server, and a
 * condition closes the gap on those that keep one. */
static int finish_if_absent(const struct remote_destination *destination, const struct output *next)
{
    bool exists;
    int rc = objects_exists(&exists, NULL, destination->storage, next->key, NULL);
    TRY(rc == CKPT_EACCESS ? CKPT_OK : rc); /* an export need not be allowed to read */
    if (exists)
        return refuse_existing(destination, next->key, false);
    rc = uploader_finish(destination->uploads, next->object,
                         CKPT_PUT_IF_ABSENT | CKPT_PUT_BEST_EFFORT);
    return rc == CKPT_EUNSUPPORTED ? uploader_finish(destination->uploads, next->object, 0) : rc;
}

static int finish(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct remote_destination *destination = arg;
    struct output *next = &destination->outputs[index];
    if (!next->object || phase_of(next->key) != destination->phase)
        return CKPT_OK;
    TRY(destination->options.overwrite ? uploader_finish(destination->uploads, next->object, 0)
                                       : finish_if_absent(destination, next));
    next->made = true;
    return CKPT_OK;
}

/* Small files have not been sent yet, so a trial shows first that the server takes any. */
static int remove_obsolete(struct remote_destination *destination)
{
    const char *trial =
        arena_format(&destination->arena, "%s.chunkpoint-trial", destination->prefix);
    TRY(trial ? VEC_PUSH(&destination->obsolete, trial) : CKPT_ENOMEM);
    TRY(storage_put(destination->storage, trial, NULL, 0, 0, destination->options.cancel));
    return storage_remove(destination->storage, destination->obsolete.items,
                          destination->obsolete.count, NULL);
}

int remote_destination_commit(struct remote_destination *destination)
{
    TRY(uploader_drain(destination->uploads));
    if (destination->obsolete.count > 0)
        TRY(remove_obsolete(destination));
    for (destination->phase = 0; destination->phase < PHASE_COUNT; destination->phase++)
        TRY(parallel_for(destination->options.count,
                         storage_traits(destination->storage)->concurrency, finish, destination));
    destination->committed = true;
    return CKPT_OK;
}

static void roll_back(struct remote_destination *destination)
{
    struct failure cause = {0};
    failure_keep(&cause, CKPT_EIO);
    struct path_list made = {0};
    for (size_t i = 0; destination->outputs && i < destination->options.count; i++)
        if (destination->outputs[i].made && !destination->outputs[i].replaces &&
            VEC_PUSH(&made, destination->outputs[i].key) != CKPT_OK)
            break;
    if (made.count > 0)
        storage_remove(destination->storage, made.items, made.count, NULL);
    VEC_FREE(&made);
    failure_raise(&cause);
}

void remote_destination_close(struct remote_destination *destination)
{
    if (!destination)
        return;
    if (!destination->committed)
        roll_back(destination);
    uploader_free(destination->uploads);
    storage_close(destination->storage);
    VEC_FREE(&destination->obsolete);
    map_free(&destination->by_key);
    map_free(&destination->folders);
    arena_free(&destination->arena);
    mem_free(destination);
}
