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
    struct storage *io;
    struct uploader *uploads;
    const char *prefix;     /* of the keys */
    struct output *outputs; /* one for each file */
    struct map by_key, folders;
    struct path_list doomed;
    enum commit_phase now;
    bool committed;
    struct arena memory;
};

static enum commit_phase phase_of(const char *key)
{
    return path_is_index(key)         ? PHASE_INDEXES
           : path_is_safetensors(key) ? PHASE_WEIGHTS
                                      : PHASE_OTHER_FILES;
}

static int add_output(struct remote_destination *self, size_t index)
{
    const struct destination_file *file = &self->options.files[index];
    struct output *added = &self->outputs[index];
    const char *key = added->key = arena_format(&self->memory, "%s%s", self->prefix, file->path);
    if (!key || file->is_folder)
        return key ? CKPT_OK : CKPT_ENOMEM;
    TRY(key_check(key));
    if (map_get(&self->by_key, key, strlen(key)))
        return fail(CKPT_EINVAL, "%s/%s would be written twice: two things have that name",
                    storage_traits(self->io)->address, key);
    TRY(map_put(&self->by_key, key, strlen(key), added));
    TRY(map_mark(&self->folders, key, (size_t)path_folder_size(key)));
    return uploader_add(&added->object, self->uploads, key, file->size);
}

static int inspect(void *arg, const char *key, uint64_t size)
{
    (void)size;
    struct remote_destination *self = arg;
    const struct destination_options *options = &self->options;
    struct output *same = map_get(&self->by_key, key, strlen(key));
    bool stale = false;
    if (!same && options->is_stale && map_get(&self->folders, key, (size_t)path_folder_size(key)))
        TRY(options->is_stale(&stale, options->is_stale_arg, key + strlen(self->prefix)));
    if (!same && !stale)
        return CKPT_OK;
    if (!options->overwrite)
        return fail(CKPT_EEXISTS, "%s/%s already exists%s; use overwrite to replace it",
                    storage_traits(self->io)->address, key,
                    stale ? ", and would be taken for the exported weights" : "");
    if (same && (destination_is_lone_file(options) || phase_of(key) == PHASE_OTHER_FILES)) {
        same->replaces = true;
        return CKPT_OK;
    }
    const char *copy = arena_strdup(&self->memory, key);
    return copy ? VEC_PUSH(&self->doomed, copy) : CKPT_ENOMEM;
}

static int check_obstacles(struct remote_destination *self)
{
    const cancel_flag *cancel = self->options.cancel;
    if (!destination_is_lone_file(&self->options))
        return storage_list(self->io, self->prefix, "", inspect, self, cancel);
    bool exists;
    TRY(objects_exists(&exists, NULL, self->io, self->prefix, cancel));
    return exists ? inspect(self, self->prefix, 0) : CKPT_OK;
}

/* Nothing shows whether an unfinished upload is still being written, so only its age can tell. */
static int clear_uploads(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct remote_destination *self = arg;
    const struct output *next = &self->outputs[index];
    if (next->object && uploader_is_multipart(next->object))
        storage_clear_debris(self->io, next->key, DRAFT_ABANDONED_MS, self->options.cancel);
    return CKPT_OK;
}

int remote_destination_open(struct remote_destination **out, const char *address,
                            const struct destination_options *options)
{
    struct remote_destination *self = *out = mem_alloc(1, sizeof *self);
    if (!self)
        return CKPT_ENOMEM;
    self->options = *options;
    const char *name;
    TRY(objects_open_parent(&self->io, &name, &self->memory, address, options->timeout_ms));
    bool slash = *name && !destination_is_lone_file(options);
    self->prefix = arena_format(&self->memory, "%s%s", name, slash ? "/" : "");
    self->outputs = arena_alloc(&self->memory, options->count, sizeof *self->outputs);
    if (!self->prefix || !self->outputs)
        return CKPT_ENOMEM;
    TRY(uploader_new(&self->uploads, self->io, options->cancel));
    for (size_t i = 0; i < options->count; i++)
        TRY(add_output(self, i));
    TRY(check_obstacles(self));
    return parallel_for(options->count, storage_traits(self->io)->concurrency, clear_uploads, self);
}

int remote_destination_write(struct remote_destination *self, const struct destination_file *file,
                             uint64_t offset, const void *bytes, size_t size)
{
    const struct output *to = &self->outputs[file - self->options.files];
    return uploader_write(self->uploads, to->object, offset, bytes, size);
}

static int finish(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct remote_destination *self = arg;
    struct output *next = &self->outputs[index];
    if (!next->object || phase_of(next->key) != self->now)
        return CKPT_OK;
    /* Something may have taken the name since the check. */
    TRY(uploader_finish(self->uploads, next->object,
                        self->options.overwrite ? 0 : CKPT_PUT_IF_ABSENT));
    next->made = true;
    return CKPT_OK;
}

int remote_destination_commit(struct remote_destination *self)
{
    TRY(uploader_drain(self->uploads));
    if (self->doomed.count > 0)
        TRY(storage_remove(self->io, self->doomed.items, self->doomed.count, NULL));
    for (self->now = 0; self->now < PHASE_COUNT; self->now++)
        TRY(parallel_for(self->options.count, storage_traits(self->io)->concurrency, finish, self));
    self->committed = true;
    return CKPT_OK;
}

static void roll_back(struct remote_destination *self)
{
    struct failure cause = {0};
    failure_keep(&cause, CKPT_EIO);
    struct path_list made = {0};
    for (size_t i = 0; self->outputs && i < self->options.count; i++)
        if (self->outputs[i].made && !self->outputs[i].replaces &&
            VEC_PUSH(&made, self->outputs[i].key) != CKPT_OK)
            break;
    if (made.count > 0)
        storage_remove(self->io, made.items, made.count, NULL);
    VEC_FREE(&made);
    failure_raise(&cause);
}

void remote_destination_close(struct remote_destination *self)
{
    if (!self)
        return;
    if (!self->committed)
        roll_back(self);
    uploader_free(self->uploads);
    storage_close(self->io);
    VEC_FREE(&self->doomed);
    map_free(&self->by_key);
    map_free(&self->folders);
    arena_free(&self->memory);
    mem_free(self);
}
