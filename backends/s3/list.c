/* Listing objects, versions and unfinished uploads, a page at a time. Anything doubtful in a page
 * is an error, since a short list would pass for a store with fewer checkpoints. */
#include "backends/s3/internal.h"
#include "base/text.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

enum {
    PROBE_AGE_MS = 3600 * 1000
};

static const int64_t YEAR_10000 = 253402300800; /* an HTTP date has four digits for the year */

struct listed_entry {
    const char *key;
    const struct xml_node *node;
};

struct walk;

/* How to ask for one kind of listing, and what to do with each entry. */
struct walk {
    struct s3_store *store;
    const char *prefix; /* below the root */
    struct aws_pair kind;
    const char *result, *entry;
    struct {
        const char *parameter, *element; /* the element gives the next page's parameter */
        bool is_key;
    } marks[2];
    int (*visit)(struct walk *walk, const char *key, const struct xml_node *entry);
    const ckpt_call *call;
    VEC(struct listed_entry) page;

    const char *after; /* below the root; NULL for all */
    ckpt_list_fn found;
    void *arg;
    struct buffer last; /* the key given last */

    int64_t age_ms;
    int64_t now_ms; /* by the server's clock, which also dated the entries */
};

static int malformed(const struct walk *walk, const char *how)
{
    return fail(CKPT_EIO, "cannot list %s: the server's list %s", walk->store->address, how);
}

/* Keys come encoded only if the server says that it did as it was asked. */
static bool decode_key(const struct xml_node *page, char *key)
{
    const char *encoding = xml_text(page, "EncodingType");
    return key && (!encoding || strcmp(encoding, "url") != 0 || url_decode(key, true));
}

static int compare_entries(const void *a, const void *b)
{
    return strcmp(((const struct listed_entry *)a)->key, ((const struct listed_entry *)b)->key);
}

/* SeaweedFS lists folder by folder, which puts "a/b" before "a.c", so each page is sorted. */
static int visit_page(struct walk *walk, const struct s3_exchange *exchange)
{
    const char *date = http_header(&exchange->response, "Date");
    time_t now = date ? curl_getdate(date, NULL) : -1;
    walk->now_ms = now > 0 && now < YEAR_10000 ? (int64_t)now * 1000 + 999 : clock_wall_ms();
    walk->page.count = 0;
    for (const struct xml_node *entry = xml_child(exchange->xml, walk->entry); entry;
         entry = xml_next(entry)) {
        char *key = xml_text(entry, "Key");
        if (!decode_key(exchange->xml, key))
            return malformed(walk, "holds a malformed key");
        if (!text_starts_with(key, walk->store->root))
            return malformed(walk, "holds a key from outside the store");
        key += strlen(walk->store->root);
        if (text_starts_with(key, walk->prefix))
            TRY(VEC_PUSH(&walk->page, (struct listed_entry){key, entry}));
    }
    VEC_SORT(&walk->page, compare_entries);
    VEC_EACH (each, &walk->page) {
        TRY(ckpt_call_check(walk->call));
        TRY(walk->visit(walk, each->key, each->node));
    }
    return CKPT_OK;
}

/* Moves `marks` on to the next page. A page may be short, or empty, and yet not be the last. */
static int turn_page(bool *more, const char *marks[2], struct arena *arena, const struct walk *walk,
                     const struct xml_node *page)
{
    const char *truncated = xml_text(page, "IsTruncated");
    if (!truncated)
        return malformed(walk, "does not say whether it is whole");
    *more = strcmp(truncated, "false") != 0;
    bool moved = false;
    for (size_t i = 0; *more && i < COUNT_OF(walk->marks) && walk->marks[i].element; i++) {
        char *mark = xml_text(page, walk->marks[i].element);
        if (!mark || !*mark || (walk->marks[i].is_key && !decode_key(page, mark)))
            continue;
        moved |= !marks[i] || strcmp(marks[i], mark) != 0;
        if (!(marks[i] = arena_strdup(arena, mark)))
            return CKPT_ENOMEM;
    }
    return !*more || moved ? CKPT_OK : malformed(walk, "is cut short with no way to go on");
}

/* MinIO refuses a prefix that ends in "." or "..". Ask for the folder, and filter. */
static int usable_size(const char *prefix)
{
    const char *slash = strrchr(prefix, '/'), *last = slash ? slash + 1 : prefix;
    return (int)(last[strspn(last, ".")] ? strlen(prefix) : (size_t)(last - prefix));
}

static int walk_pages(struct walk *walk, struct arena *arena)
{
    const char *root = walk->store->root, *marks[2] = {0};
    const char *prefix =
        arena_format(arena, "%s%.*s", root, usable_size(walk->prefix), walk->prefix);
    const char *after = walk->after ? arena_format(arena, "%s%s", root, walk->after) : NULL;
    int rc = prefix && (after || !walk->after) ? CKPT_OK : CKPT_ENOMEM;
    for (bool more = true; more && rc == CKPT_OK;) {
        struct s3_exchange exchange = {.verb = "list",
                                       .query = {walk->kind,
                                                 {"encoding-type", "url"},
                                                 {"prefix", prefix},
                                                 {"start-after", marks[0] ? NULL : after},
                                                 {walk->marks[0].parameter, marks[0]},
                                                 {walk->marks[1].parameter, marks[1]}},
                                       .http.method = "GET",
                                       .expects = walk->result};
        rc = s3_send(walk->store, &exchange, walk->call);
        if (rc == CKPT_OK)
            rc = visit_page(walk, &exchange);
        if (rc == CKPT_OK)
            rc = turn_page(&more, marks, arena, walk, exchange.xml);
        s3_exchange_free(&exchange);
    }
    return rc == CKPT_ENOTFOUND ? CKPT_EIO : rc;
}

static int walk_all(struct walk *walk)
{
    struct arena arena = {0};
    int rc = walk_pages(walk, &arena);
    arena_free(&arena);
    buffer_free(&walk->last);
    VEC_FREE(&walk->page);
    return rc;
}

static struct walk walk_of_objects(struct s3_store *store, const char *prefix,
                                   const ckpt_call *call)
{
    return (struct walk){.store = store,
                         .prefix = prefix,
                         .kind = {"list-type", "2"},
                         .result = "ListBucketResult",
                         .entry = "Contents",
                         .marks = {{"continuation-token", "NextContinuationToken", false}},
                         .call = call};
}

static int read_size(uint64_t *out, const struct walk *walk, const struct xml_node *entry)
{
    const char *size = xml_text(entry, "Size");
    if (!size || !*size || size[strspn(size, "0123456789")])
        return malformed(walk, "lacks an object's size");
    *out = strtoull(size, NULL, 10);
    return CKPT_OK;
}

static int give_object(struct walk *walk, const char *key, const struct xml_node *entry)
{
    if (text_starts_with(key, S3_PROBE) || !*key || (walk->after && strcmp(key, walk->after) <= 0))
        return CKPT_OK;
    /* After CKPT_EIO the listing would go on from the last key, and so pass over this one. */
    if (strcmp(key, buffer_text(&walk->last)) <= 0)
        return fail(CKPT_EUNSUPPORTED, "cannot list %s: the server's list is not in order, at %s",
                    walk->store->address, key);
    uint64_t size = 0;
    TRY(read_size(&size, walk, entry));
    walk->last.size = 0;
    buffer_printf(&walk->last, "%s", key);
    TRY(buffer_status(&walk->last));
    return walk->found(walk->arg, key, size);
}

int s3_list(void *self, const char *prefix, const char *after, ckpt_list_fn found, void *arg,
            const ckpt_call *call)
{
    struct walk walk = walk_of_objects(self, prefix, call);
    walk.visit = give_object;
    walk.found = found;
    walk.arg = arg;
    /* Servers disagree about a start that lies outside the prefix, so none is sent. */
    if (*after && text_starts_with(after, prefix))
        walk.after = after;
    else if (strcmp(after, prefix) > 0)
        return CKPT_OK;
    return walk_all(&walk);
}

static int add_old_version(struct walk *walk, const char *key, const struct xml_node *entry)
{
    (void)key;
    const char *is_latest = xml_text(entry, "IsLatest");
    uint64_t size = 0;
    if (is_latest && strcmp(is_latest, "false") == 0)
        TRY(read_size(&size, walk, entry));
    *(uint64_t *)walk->arg += size;
    return CKPT_OK;
}

int s3_add_old_versions(struct s3_store *store, const char *prefix, uint64_t *bytes,
                        const ckpt_call *call)
{
    return walk_all(&(struct walk){.store = store,
                                   .prefix = prefix,
                                   .kind = {"versions", ""},
                                   .result = "ListVersionsResult",
                                   .entry = "Version",
                                   .marks = {{"key-marker", "NextKeyMarker", true},
                                             {"version-id-marker", "NextVersionIdMarker", false}},
                                   .visit = add_old_version,
                                   .call = call,
                                   .arg = bytes});
}

static bool is_old(const struct walk *walk, const char *time)
{
    int64_t made_ms = aws_parse_time(time);
    return made_ms != 0 && walk->now_ms - made_ms >= walk->age_ms;
}

static int remove_old_probe(struct walk *walk, const char *key, const struct xml_node *entry)
{
    if (!is_old(walk, xml_text(entry, "LastModified")))
        return CKPT_OK;
    int rc = s3_remove(walk->store, &key, 1, walk->call);
    return rc == CKPT_EACCESS ? CKPT_OK : rc; /* an empty object that is locked does no harm */
}

static int abort_old_upload(struct walk *walk, const char *key, const struct xml_node *entry)
{
    const char *id = xml_text(entry, "UploadId");
    /* Without an ID, the same request would remove the object of that name. */
    if (!id || !*id)
        return malformed(walk, "lacks an upload's ID");
    return is_old(walk, xml_text(entry, "Initiated"))
               ? s3_upload_abort(walk->store, key, id, walk->call)
               : CKPT_OK;
}

int s3_clear_debris(void *self, const char *prefix, int64_t age_ms, const ckpt_call *call)
{
    struct s3_store *store = self;
    if (!store->probes_cleared) {
        struct walk probes = walk_of_objects(store, S3_PROBE, call);
        probes.visit = remove_old_probe;
        probes.age_ms = PROBE_AGE_MS;
        TRY(walk_all(&probes));
        store->probes_cleared = true;
    }
    struct walk uploads = {.store = store,
                           .prefix = prefix,
                           .kind = {"uploads", ""},
                           .result = "ListMultipartUploadsResult",
                           .entry = "Upload",
                           .marks = {{"key-marker", "NextKeyMarker", true},
                                     {"upload-id-marker", "NextUploadIdMarker", false}},
                           .visit = abort_old_upload,
                           .call = call,
                           .age_ms = age_ms};
    int rc = walk_all(&uploads);
    /* Seeing uploads takes a permission that policies often leave out. Cleanup goes on without. */
    return rc == CKPT_EACCESS || rc == CKPT_EUNSUPPORTED ? CKPT_OK : rc;
}
