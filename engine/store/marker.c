/* Reading and rewriting the store's marker. */
#include "engine/store/marker.h"

#include <string.h>

/* Its envelope's version is what a reader needs, and `format` what a writer does. */
struct marker {
    uint64_t format;
    struct uid store_id;
    bool has_commits;
};

static int decode_marker(struct marker *out, const struct buffer *object)
{
    struct cursor in;
    TRY(envelope_open(&in, object, OBJECT_MARKER));
    out->format = max_u64(cursor_varint(&in, UINT64_MAX), 1);
    if (out->format == FORMAT_VERSION) {
        cursor_get(&in, &out->store_id, sizeof out->store_id);
        out->has_commits = cursor_varint(&in, 1);
    }
    return CKPT_OK;
}

static void apply_marker(ckpt_store *store, const struct marker *marker)
{
    store->format = (unsigned)min_u64(marker->format, FORMAT_VERSION + 1);
    store->has_commits = marker->has_commits;
}

static int read_marker(struct marker *out, ckpt_store *store, const cancel_flag *cancel)
{
    *out = (struct marker){0};
    struct buffer object = {0};
    int rc = storage_get_all(store->storage, KEY_MARKER, 64, 64 * KIB, &object, cancel);
    if (rc == CKPT_OK)
        rc = decode_marker(out, &object);
    bool maybe_newer = object.size >= 8 && memcmp(object.data, "CKPTM", 5) == 0 &&
                       (object.data[6] > envelope_version(OBJECT_MARKER) || object.data[7] != 0);
    buffer_free(&object);
    if (rc == CKPT_ECORRUPT && maybe_newer)
        return fail(CKPT_EVERSION,
                    "the store %s has a newer format than this release reads, or its " KEY_MARKER
                    " is damaged: upgrade Chunkpoint, or delete that file",
                    store_address(store));
    if (rc == CKPT_EVERSION)
        return fail_within(rc, "the store %s", store_address(store));
    rc = rc == CKPT_ELIMIT ? CKPT_ECORRUPT : rc;
    if (rc == CKPT_OK || rc == CKPT_ENOTFOUND || rc == CKPT_ECORRUPT)
        apply_marker(store, out);
    return rc;
}

int marker_read(ckpt_store *store, const cancel_flag *cancel)
{
    return read_marker(&(struct marker){0}, store, cancel);
}

static int write_marker(ckpt_store *store, struct marker *next, unsigned flags,
                        const cancel_flag *cancel)
{
    if (!uid_is_set(next->store_id))
        TRY(random_fill(&next->store_id, sizeof next->store_id));
    next->format = FORMAT_VERSION;
    struct buffer object = {0};
    envelope_begin(&object, OBJECT_MARKER);
    buffer_put_varint(&object, next->format);
    buffer_put(&object, &next->store_id, sizeof next->store_id);
    buffer_put_varint(&object, next->has_commits);
    int rc = envelope_seal(&object);
    if (rc == CKPT_OK)
        rc = storage_put(store->storage, KEY_MARKER, &(ckpt_bytes){object.data, object.size}, 1,
                         flags, cancel);
    buffer_free(&object);
    if (rc == CKPT_OK)
        apply_marker(store, next);
    return rc;
}

/* It is read first, since a newer release may have raised it. `has_commits` may be NULL. */
static int rewrite(ckpt_store *store, unsigned least_format, const bool *has_commits,
                   const cancel_flag *cancel)
{
    struct marker marker;
    int rc = read_marker(&marker, store, cancel);
    if (rc != CKPT_OK && rc != CKPT_ENOTFOUND && rc != CKPT_ECORRUPT)
        return rc;
    if (marker.format > FORMAT_VERSION || store_is_dry(store) ||
        (marker.format >= least_format && (!has_commits || *has_commits == marker.has_commits)))
        return store_check_writable(store);
    marker.has_commits = has_commits ? *has_commits : marker.has_commits;
    /* Raising it comes before a removal, which must work on a full disk. */
    unsigned flags = rc == CKPT_ENOTFOUND ? CKPT_PUT_IF_ABSENT
                     : has_commits        ? 0
                                          : CKPT_PUT_ESSENTIAL;
    rc = write_marker(store, &marker, flags, cancel);
    if (rc == CKPT_EEXISTS)
        rc = marker_read(store, cancel);
    if (rc != CKPT_OK)
        return fail_within(rc, "cannot %s the store", store->format ? "upgrade" : "create");
    return store_check_writable(store);
}

int marker_create(ckpt_store *store, const cancel_flag *cancel)
{
    return store->format != 0 ? CKPT_OK : rewrite(store, 1, NULL, cancel);
}

int marker_raise(ckpt_store *store, const cancel_flag *cancel)
{
    return store->format == FORMAT_VERSION ? CKPT_OK : rewrite(store, FORMAT_VERSION, NULL, cancel);
}

int marker_note_commits(ckpt_store *store, bool has_commits, const cancel_flag *cancel)
{
    return store->has_commits == has_commits ? CKPT_OK
                                             : rewrite(store, FORMAT_VERSION, &has_commits, cancel);
}
