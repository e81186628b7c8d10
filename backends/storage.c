/* The one way in to a backend: checks the arguments, then makes the call with retries. */
#include "backends/storage.h"

#include "backends/call.h"
#include "backends/key.h"
#include "backends/registry.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    LARGEST_TRUSTED_HINT = 64 << 20,
    STUCK_GRACE_MS = 500 /* for a backend to notice its deadline and return */
};

/* A call in flight, on its thread's stack. */
struct pending_call {
    struct pending_call *next;
    int64_t started_ms;
};

struct storage {
    struct backend backend;
    void *self;
    ckpt_backend_traits traits;
    char *address;    /* as given */
    const char **key; /* while it opens around that */
    int64_t timeout_ms;
    _Atomic uint64_t retries;
    bool is_dry;
    atomic_bool has_advised;

    pthread_mutex_t lock;
    struct pending_call *pending_calls; /* newest first */
};

/* The arguments and results of one operation, kept across its attempts. */
struct request {
    struct storage *storage;
    const char *key; /* or prefix */
    const char *const *keys;
    const ckpt_bytes *parts;
    size_t count; /* of keys, parts or bytes */
    unsigned flags;
    void *bytes;
    uint64_t offset;
    int64_t age_ms;
    void *upload;
    uint32_t number; /* of a part, or of parts */

    size_t got;
    uint64_t size;
    bool maybe_made;
};

struct counted_call {
    struct storage *storage;
    call_attempt attempt;
    void *arg;
    bool has_tried;
};

static int attempt_counted(void *arg, const ckpt_call *call)
{
    struct counted_call *counted = arg;
    if (counted->has_tried)
        counted->storage->retries++;
    counted->has_tried = true;
    return counted->attempt(counted->arg, call);
}

static int run(struct storage *storage, call_attempt attempt, void *arg, const cancel_flag *cancel)
{
    pthread_mutex_lock(&storage->lock);
    struct pending_call own = {storage->pending_calls, clock_steady_ms()};
    storage->pending_calls = &own;
    pthread_mutex_unlock(&storage->lock);

    int rc =
        call_with_retries(attempt_counted, &(struct counted_call){storage, attempt, arg, false},
                          storage->timeout_ms, storage->traits.retry_ms, cancel);

    pthread_mutex_lock(&storage->lock);
    struct pending_call **link = &storage->pending_calls;
    while (*link != &own)
        link = &(*link)->next;
    *link = own.next;
    pthread_mutex_unlock(&storage->lock);
    return rc;
}

int64_t storage_timeout_ms(const struct storage *storage)
{
    return storage->timeout_ms;
}

uint64_t storage_retries(struct storage *storage)
{
    return storage->retries;
}

int storage_check_stuck(struct storage *storage)
{
    int64_t now = clock_steady_ms(), longest_ms = 0;
    pthread_mutex_lock(&storage->lock);
    for (const struct pending_call *call = storage->pending_calls; call; call = call->next)
        longest_ms = now - call->started_ms;
    pthread_mutex_unlock(&storage->lock);
    if (longest_ms - STUCK_GRACE_MS <= storage->timeout_ms)
        return CKPT_OK;
    return fail(CKPT_ETIMEDOUT, "a call to %s has hung for %.1f s and cannot be interrupted",
                storage->traits.address, (double)longest_ms / 1e3);
}

static int attempt_open(void *arg, const ckpt_call *call)
{
    struct storage *storage = arg;
    storage->traits = (ckpt_backend_traits)CKPT_STRUCT_INIT(ckpt_backend_traits);
    if (storage->key)
        return storage->backend.ops.open_around(&storage->self, &storage->traits, storage->key,
                                                storage->address, storage->backend.arg, call);
    return storage->backend.ops.open(&storage->self, &storage->traits, storage->address,
                                     storage->backend.arg, call);
}

static int complete_traits(struct storage *storage)
{
    ckpt_backend_traits *traits = &storage->traits;
    traits->struct_size = sizeof *traits;
    if (!traits->address)
        traits->address = storage->address;
    if (!traits->alignment)
        traits->alignment = 1;
    if (!traits->concurrency)
        traits->concurrency = 4;
    if (!traits->read_bytes)
        traits->read_bytes = 4 * MIB;
    if (4 * KIB % traits->alignment != 0)
        return fail(CKPT_EINVAL,
                    "%s: the backend's alignment, %u, is not a power of two up to 4096",
                    traits->address, traits->alignment);
    if ((traits->caps & CKPT_CAP_WRITE) &&
        (!storage->backend.ops.put || !storage->backend.ops.remove))
        return fail(CKPT_EINVAL, "%s: the backend claims CKPT_CAP_WRITE but lacks put or remove",
                    traits->address);
    if ((traits->caps & CKPT_CAP_CACHE) &&
        (!storage->backend.ops.fetch || !storage->backend.ops.is_cached))
        return fail(CKPT_EINVAL,
                    "%s: the backend claims CKPT_CAP_CACHE but lacks fetch or is_cached",
                    traits->address);
    return CKPT_OK;
}

static int open_backend(struct storage *storage, const char *address, const cancel_flag *cancel)
{
    TRY(registry_resolve(&storage->backend, address));
    storage->address = mem_strdup(address);
    if (!storage->address)
        return CKPT_ENOMEM;
    TRY(run(storage, attempt_open, storage, cancel));
    int rc = complete_traits(storage);
    if (rc != CKPT_OK)
        storage->backend.ops.close(storage->self);
    return rc;
}

static void free_storage(struct storage *storage)
{
    pthread_mutex_destroy(&storage->lock);
    mem_free(storage->address);
    mem_free(storage);
}

static int open_storage(struct storage **out, const char **key, const char *address,
                        int64_t timeout_ms, const cancel_flag *cancel)
{
    *out = NULL;
    struct storage *storage = mem_alloc(1, sizeof *storage);
    if (!storage)
        return CKPT_ENOMEM;
    storage->timeout_ms = timeout_ms;
    pthread_mutex_init(&storage->lock, NULL);
    storage->key = key;
    int rc = open_backend(storage, address, cancel);
    storage->key = NULL;
    if (rc == CKPT_OK)
        *out = storage;
    else
        free_storage(storage);
    return rc;
}

int storage_open(struct storage **out, const char *address, int64_t timeout_ms)
{
    return open_storage(out, NULL, address, timeout_ms, NULL);
}

bool storage_opens_around(const char *address)
{
    struct backend backend;
    return registry_resolve(&backend, address) == CKPT_OK && backend.ops.open_around;
}

int storage_open_around(struct storage **out, const char **key, const char *address,
                        int64_t timeout_ms, const cancel_flag *cancel)
{
    return open_storage(out, key, address, timeout_ms, cancel);
}

bool storage_accepts(const char *address)
{
    struct backend backend;
    return registry_resolve(&backend, address) == CKPT_OK &&
           (!backend.ops.accepts || backend.ops.accepts(address, backend.arg));
}

void storage_close(struct storage *storage)
{
    if (!storage)
        return;
    storage->backend.ops.close(storage->self);
    free_storage(storage);
}

const ckpt_backend_traits *storage_traits(const struct storage *storage)
{
    return &storage->traits;
}

void storage_make_dry(struct storage *storage)
{
    storage->is_dry = true;
}

int storage_check_writable(const struct storage *storage)
{
    if (storage->is_dry)
        return fail(CKPT_EACCESS, "%s was opened for a dry run", storage->traits.address);
    if (storage->traits.caps & CKPT_CAP_WRITE)
        return CKPT_OK;
    return fail(CKPT_EACCESS, "cannot write to %s: its backend is read-only; use a folder or s3://",
                storage->traits.address);
}

static int attempt_put(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    int rc = request->storage->backend.ops.put(request->storage->self, request->key, request->parts,
                                               request->count, request->flags, call);
    request->maybe_made |= rc == CKPT_EUNKNOWN;
    return rc;
}

/* However the later attempts ended, a doubtful one may yet take effect. */
static int outcome_of_put(const struct request *request, int rc)
{
    if (request->maybe_made && (request->flags & CKPT_PUT_IF_ABSENT) && rc != CKPT_OK &&
        rc != CKPT_EEXISTS)
        return fail_within(CKPT_EUNKNOWN, "%s may or may not have been written", request->key);
    return rc;
}

int storage_put(struct storage *storage, const char *key, const ckpt_bytes *parts, size_t count,
                unsigned flags, const cancel_flag *cancel)
{
    TRY(key_check(key));
    TRY(storage_check_writable(storage));
    struct request request = {
        .storage = storage, .key = key, .parts = parts, .count = count, .flags = flags};
    return outcome_of_put(&request, run(storage, attempt_put, &request, cancel));
}

static int attempt_get(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    request->got = 0;
    return request->storage->backend.ops.get(request->storage->self, request->key, request->offset,
                                             request->bytes, request->count, &request->got, call);
}

int storage_get(struct storage *storage, const char *key, uint64_t offset, void *bytes, size_t size,
                size_t *got, const cancel_flag *cancel)
{
    *got = 0;
    TRY(key_check(key));
    struct request request = {
        .storage = storage, .key = key, .offset = offset, .bytes = bytes, .count = size};
    TRY(run(storage, attempt_get, &request, cancel));
    *got = request.got;
    return CKPT_OK;
}

/* Asks for one byte more than `size`, which tells whether the object ends there. */
static int get_start(struct storage *storage, const char *key, size_t size, struct buffer *out,
                     const cancel_flag *cancel)
{
    out->size = 0;
    uint8_t *room = buffer_extend(out, size + 1);
    if (!room)
        return buffer_status(out);
    int rc = storage_get(storage, key, 0, room, size + 1, &out->size, cancel);
    room[out->size] = 0;
    return rc;
}

int storage_get_all(struct storage *storage, const char *key, uint64_t size_hint, uint64_t limit,
                    struct buffer *out, const cancel_flag *cancel)
{
    limit = min_u64(limit, PTRDIFF_MAX);
    /* A hint may come from another stored object, so no large buffer is made on its word. */
    if (size_hint > LARGEST_TRUSTED_HINT)
        TRY(storage_stat(storage, key, &size_hint, cancel));
    uint64_t expected = min_u64(size_hint ? size_hint : 64 * KIB, limit);
    /* Each read starts afresh, so that an object replaced meanwhile never comes back mixed. */
    while (expected <= limit) {
        TRY(get_start(storage, key, expected, out, cancel));
        if (out->size <= expected)
            return CKPT_OK;
        out->size = 0;
        uint64_t size;
        TRY(storage_stat(storage, key, &size, cancel));
        expected = max_u64(size, expected + 1);
    }
    return fail(CKPT_ELIMIT, "%s in %s is larger than its limit of %" PRIu64 " bytes", key,
                storage->traits.address, limit);
}

static int attempt_stat(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.stat(request->storage->self, request->key, &request->size,
                                              call);
}

int storage_stat(struct storage *storage, const char *key, uint64_t *size,
                 const cancel_flag *cancel)
{
    TRY(key_check(key));
    struct request request = {.storage = storage, .key = key};
    TRY(run(storage, attempt_stat, &request, cancel));
    if (size)
        *size = request.size;
    return CKPT_OK;
}

static int attempt_version(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.version(request->storage->self, request->key,
                                                 &request->size, call);
}

int storage_version(struct storage *storage, const char *key, uint64_t *version,
                    const cancel_flag *cancel)
{
    TRY(key_check(key));
    struct request request = {.storage = storage, .key = key};
    TRY(run(storage, storage->backend.ops.version ? attempt_version : attempt_stat, &request,
            cancel));
    *version = request.size;
    return CKPT_OK;
}

struct fetch_request {
    struct storage *storage;
    const char *key, **path;
    _Atomic uint64_t *arrived;
};

static int attempt_fetch(void *arg, const ckpt_call *call)
{
    const struct fetch_request *request = arg;
    ckpt_call counted = *call;
    counted.arrived = request->arrived;
    return request->storage->backend.ops.fetch(request->storage->self, request->key, request->path,
                                               &counted);
}

int storage_fetch(struct storage *storage, const char *key, const char **path,
                  _Atomic uint64_t *arrived, const cancel_flag *cancel)
{
    TRY(key_check(key));
    return run(storage, attempt_fetch, &(struct fetch_request){storage, key, path, arrived},
               cancel);
}

bool storage_is_out_of_reach(struct storage *storage, const char *key)
{
    unsigned both = CKPT_CAP_CACHE | CKPT_CAP_OFFLINE;
    return (storage->traits.caps & both) == both &&
           !storage->backend.ops.is_cached(storage->self, key);
}

bool storage_is_in_memory(struct storage *storage, const char *key)
{
    return (storage->traits.caps & CKPT_CAP_FILESYSTEM) && storage->backend.ops.is_cached &&
           storage->backend.ops.is_cached(storage->self, key);
}

struct listing {
    struct storage *storage;
    const char *prefix;
    ckpt_list_fn found;
    void *arg;
    char last[KEY_LONGEST + 1];
    struct failure stopped; /* by `found` */
};

static int forward_key(void *arg, const char *key, uint64_t size)
{
    struct listing *list = arg;
    /* Other software may leave names in a store that are no keys, such as "folder/" markers. */
    if (!key_is_valid(key))
        return CKPT_OK;
    memcpy(list->last, key, strlen(key) + 1);
    return failure_keep(&list->stopped, list->found(list->arg, key, size));
}

static int attempt_list(void *arg, const ckpt_call *call)
{
    struct listing *list = arg;
    char after[sizeof list->last];
    memcpy(after, list->last, sizeof after);
    int rc = list->storage->backend.ops.list(list->storage->self, list->prefix, after, forward_key,
                                             list, call);
    /* The caller's own status is final, even one that looks like a passing error. */
    return list->stopped.status == CKPT_OK ? rc : CKPT_OK;
}

int storage_list(struct storage *storage, const char *prefix, const char *after, ckpt_list_fn found,
                 void *arg, const cancel_flag *cancel)
{
    struct listing list = {
        .storage = storage, .prefix = prefix ? prefix : "", .found = found, .arg = arg};
    TRY(key_check_prefix(list.prefix));
    /* No key is longer than this, so cutting `after` short changes no comparison. */
    snprintf(list.last, sizeof list.last, "%s", after ? after : "");
    char before[sizeof list.last];
    int rc;
    do {
        memcpy(before, list.last, sizeof before);
        rc = run(storage, attempt_list, &list, cancel);
    } while ((rc == CKPT_ETIMEDOUT || rc == CKPT_EIO) && strcmp(list.last, before) > 0);
    TRY(rc);
    return failure_raise(&list.stopped);
}

static int attempt_remove(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.remove(request->storage->self, request->keys,
                                                request->count, call);
}

int storage_remove(struct storage *storage, const char *const *keys, size_t count,
                   const cancel_flag *cancel)
{
    enum {
        BATCH = 1000 /* each has its own deadline, so a large cleanup is not taken for a hang */
    };
    for (size_t i = 0; i < count; i++)
        TRY(key_check(keys[i]));
    if (storage->is_dry)
        return CKPT_OK;
    TRY(storage_check_writable(storage));
    struct failure first = {0};
    for (size_t done = 0; done < count; done += BATCH) {
        struct request request = {
            .storage = storage, .keys = keys + done, .count = min_u64(count - done, BATCH)};
        int rc = failure_keep(&first, run(storage, attempt_remove, &request, cancel));
        /* A refusal concerns its own keys. Any other failure would only be waited for again. */
        if (rc != CKPT_EACCESS)
            TRY(rc);
    }
    return failure_raise(&first);
}

static int attempt_sync(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.sync(request->storage->self, request->key, call);
}

int storage_sync(struct storage *storage, const char *key, const cancel_flag *cancel)
{
    TRY(key_check(key));
    struct request request = {.storage = storage, .key = key};
    return storage->backend.ops.sync ? run(storage, attempt_sync, &request, cancel) : CKPT_OK;
}

static int attempt_free_space(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.free_space(request->storage->self, &request->size, call);
}

int storage_free_space(struct storage *storage, uint64_t *bytes, const cancel_flag *cancel)
{
    struct request request = {.storage = storage, .size = UINT64_MAX};
    int rc = storage->backend.ops.free_space ? run(storage, attempt_free_space, &request, cancel)
                                             : CKPT_OK;
    *bytes = request.size;
    return rc;
}

static int attempt_old_version_bytes(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.old_version_bytes(request->storage->self, request->keys,
                                                           request->count, &request->size, call);
}

int storage_old_version_bytes(struct storage *storage, const char *const *prefixes, size_t count,
                              uint64_t *bytes, const cancel_flag *cancel)
{
    struct request request = {.storage = storage, .keys = prefixes, .count = count};
    if (storage->backend.ops.old_version_bytes)
        TRY(run(storage, attempt_old_version_bytes, &request, cancel));
    *bytes = request.size;
    return CKPT_OK;
}

bool storage_take_advice(struct storage *storage, char *text, size_t size)
{
    enum {
        ADVICE_MS = 10000
    };
    int64_t timeout_ms = storage->timeout_ms > 0 && storage->timeout_ms < ADVICE_MS
                             ? storage->timeout_ms
                             : ADVICE_MS;
    *text = 0;
    if (storage->backend.ops.advise && !atomic_exchange(&storage->has_advised, true))
        storage->backend.ops.advise(
            storage->self, text, size,
            &(ckpt_call){.started_ms = clock_steady_ms(), .timeout_ms = timeout_ms});
    return *text;
}

static int attempt_clear_debris(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.clear_debris(request->storage->self, request->key,
                                                      request->age_ms, call);
}

int storage_clear_debris(struct storage *storage, const char *prefix, int64_t age_ms,
                         const cancel_flag *cancel)
{
    TRY(key_check_prefix(prefix));
    if (storage->is_dry)
        return CKPT_OK;
    TRY(storage_check_writable(storage));
    struct request request = {.storage = storage, .key = prefix, .age_ms = age_ms};
    return storage->backend.ops.clear_debris ? run(storage, attempt_clear_debris, &request, cancel)
                                             : CKPT_OK;
}

struct storage_upload {
    struct storage *storage;
    void *self;
    char key[KEY_LONGEST + 1];
};

static int attempt_upload_begin(void *arg, const ckpt_call *call)
{
    struct storage_upload *upload = arg;
    return upload->storage->backend.ops.upload_begin(upload->storage->self, &upload->self,
                                                     upload->key, call);
}

int storage_upload_begin(struct storage_upload **out, struct storage *storage, const char *key,
                         const cancel_flag *cancel)
{
    const ckpt_backend_ops *ops = &storage->backend.ops;
    *out = NULL;
    TRY(key_check(key));
    TRY(storage_check_writable(storage));
    if (!ops->upload_begin || !ops->upload_part || !ops->upload_finish || !ops->upload_end)
        return fail(CKPT_EUNSUPPORTED, "%s cannot take an object in pieces",
                    storage->traits.address);
    struct storage_upload *upload = mem_alloc(1, sizeof *upload);
    if (!upload)
        return CKPT_ENOMEM;
    upload->storage = storage;
    memcpy(upload->key, key, strlen(key) + 1);
    int rc = run(storage, attempt_upload_begin, upload, cancel);
    if (rc == CKPT_OK)
        *out = upload;
    else
        mem_free(upload);
    return rc;
}

static int attempt_upload_part(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    return request->storage->backend.ops.upload_part(request->storage->self, request->upload,
                                                     request->number, request->parts,
                                                     request->count, call);
}

int storage_upload_part(struct storage_upload *upload, uint32_t number, const ckpt_bytes *parts,
                        size_t count, const cancel_flag *cancel)
{
    if (number >= STORAGE_UPLOAD_MOST_PARTS)
        return fail(CKPT_ELIMIT, "%s has more than %d parts", upload->key,
                    STORAGE_UPLOAD_MOST_PARTS);
    struct request request = {.storage = upload->storage,
                              .upload = upload->self,
                              .number = number,
                              .parts = parts,
                              .count = count};
    return run(request.storage, attempt_upload_part, &request, cancel);
}

static int attempt_upload_finish(void *arg, const ckpt_call *call)
{
    struct request *request = arg;
    int rc = request->storage->backend.ops.upload_finish(request->storage->self, request->upload,
                                                         request->number, request->flags, call);
    request->maybe_made |= rc == CKPT_EUNKNOWN;
    return rc;
}

int storage_upload_finish(struct storage_upload *upload, uint32_t count, unsigned flags,
                          const cancel_flag *cancel)
{
    if (count == 0 || count > STORAGE_UPLOAD_MOST_PARTS)
        return fail(CKPT_EINVAL, "%s cannot be made of %u parts", upload->key, count);
    struct request request = {.storage = upload->storage,
                              .key = upload->key,
                              .upload = upload->self,
                              .number = count,
                              .flags = flags};
    return outcome_of_put(&request, run(request.storage, attempt_upload_finish, &request, cancel));
}

void storage_upload_close(struct storage_upload *upload)
{
    enum {
        ABORT_MS = 10000 /* what is not aborted by then is left to clear_debris */
    };
    if (!upload)
        return;
    struct failure before = {0};
    failure_keep(&before, CKPT_EIO);
    ckpt_call call = {.started_ms = clock_steady_ms(), .timeout_ms = ABORT_MS};
    upload->storage->backend.ops.upload_end(upload->storage->self, upload->self, &call);
    failure_raise(&before);
    mem_free(upload);
}
