/* Listing objects and unfinished uploads, a page at a time. Anything doubtful in a page is an
 * error, since a short list would pass for a store with fewer checkpoints. */
#include "backends/s3/internal.h"
#include "base/text.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

enum {
    PROBE_AGE_MS = 3600 * 1000
};

static const int64_t YEAR_10000 = 253402300800; /* an HTTP date has four digits for the year */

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
    int (*visit)(struct walk *w, const char *key, const struct xml_node *entry);
    const ckpt_call *call;

    const char *after; /* below the root; NULL for all */
    ckpt_list_fn found;
    void *arg;
    struct buffer last; /* the key given last */

    int64_t age_ms;
    int64_t now_ms; /* by the server's clock, which also dated the entries */
};

static int malformed(const struct walk *w, const char *how)
{
    return fail(CKPT_EIO, "cannot list %s: the server's list %s", w->store->address, how);
}

/* Keys come encoded only if the server says that it did as it was asked. */
static bool decode_key(const struct xml_node *page, char *key)
{
    const char *encoding = xml_text(page, "EncodingType");
    return key && (!encoding || strcmp(encoding, "url") != 0 || url_decode(key, true));
}

static int visit_page(struct walk *w, const struct s3_exchange *x)
{
    const char *date = http_header(&x->reply, "Date");
    time_t now = date ? curl_getdate(date, NULL) : -1;
    w->now_ms = now > 0 && now < YEAR_10000 ? (int64_t)now * 1000 + 999 : clock_wall_ms();
    for (const struct xml_node *entry = xml_child(x->xml, w->entry); entry;
         entry = xml_next(entry)) {
        char *key = xml_text(entry, "Key");
        if (!decode_key(x->xml, key))
            return malformed(w, "holds a malformed key");
        if (!text_starts_with(key, w->store->root))
            return malformed(w, "holds a key from outside the store");
        key += strlen(w->store->root);
        TRY(ckpt_call_check(w->call));
        if (text_starts_with(key, w->prefix))
            TRY(w->visit(w, key, entry));
    }
    return CKPT_OK;
}

/* Moves `marks` on to the next page. A page may be short, or empty, and yet not be the last. */
static int turn_page(bool *more, const char *marks[2], struct arena *memory, const struct walk *w,
                     const struct xml_node *page)
{
    const char *truncated = xml_text(page, "IsTruncated");
    if (!truncated)
        return malformed(w, "does not say whether it is whole");
    *more = strcmp(truncated, "false") != 0;
    bool moved = false;
    for (size_t i = 0; *more && i < COUNT_OF(w->marks) && w->marks[i].element; i++) {
        char *mark = xml_text(page, w->marks[i].element);
        if (!mark || !*mark || (w->marks[i].is_key && !decode_key(page, mark)))
            continue;
        moved |= !marks[i] || strcmp(marks[i], mark) != 0;
        if (!(marks[i] = arena_strdup(memory, mark)))
            return CKPT_ENOMEM;
    }
    return !*more || moved ? CKPT_OK : malformed(w, "is cut short with no way to go on");
}

/* MinIO refuses a prefix that ends in "." or "..". Ask for the folder, and filter. */
static int usable_size(const char *prefix)
{
    const char *slash = strrchr(prefix, '/'), *last = slash ? slash + 1 : prefix;
    return (int)(last[strspn(last, ".")] ? strlen(prefix) : (size_t)(last - prefix));
}

static int walk_pages(struct walk *w, struct arena *memory)
{
    const char *root = w->store->root, *marks[2] = {0};
    const char *prefix = arena_format(memory, "%s%.*s", root, usable_size(w->prefix), w->prefix);
    const char *after = w->after ? arena_format(memory, "%s%s", root, w->after) : NULL;
    int rc = prefix && (after || !w->after) ? CKPT_OK : CKPT_ENOMEM;
    for (bool more = true; more && rc == CKPT_OK;) {
        struct s3_exchange x = {.verb = "list",
                                .query = {w->kind,
                                          {"encoding-type", "url"},
                                          {"prefix", prefix},
                                          {"start-after", marks[0] ? NULL : after},
                                          {w->marks[0].parameter, marks[0]},
                                          {w->marks[1].parameter, marks[1]}},
                                .http.method = "GET",
                                .expects = w->result};
        rc = s3_send(w->store, &x, w->call);
        if (rc == CKPT_OK)
            rc = visit_page(w, &x);
        if (rc == CKPT_OK)
            rc = turn_page(&more, marks, memory, w, x.xml);
        s3_exchange_free(&x);
    }
    return rc == CKPT_ENOTFOUND ? CKPT_EIO : rc;
}

static int walk_all(struct walk *w)
{
    struct arena memory = {0};
    int rc = walk_pages(w, &memory);
    arena_free(&memory);
    buffer_free(&w->last);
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

static int give_object(struct walk *w, const char *key, const struct xml_node *entry)
{
    if (text_starts_with(key, S3_PROBE) || !*key || (w->after && strcmp(key, w->after) <= 0))
        return CKPT_OK;
    if (strcmp(key, buffer_text(&w->last)) <= 0)
        return malformed(w, "is not in order");
    const char *size = xml_text(entry, "Size");
    if (!size || !*size || size[strspn(size, "0123456789")])
        return malformed(w, "lacks an object's size");
    w->last.size = 0;
    buffer_printf(&w->last, "%s", key);
    TRY(buffer_status(&w->last));
    return w->found(w->arg, key, strtoull(size, NULL, 10));
}

int s3_list(void *self, const char *prefix, const char *after, ckpt_list_fn found, void *arg,
            const ckpt_call *call)
{
    struct walk w = walk_of_objects(self, prefix, call);
    w.visit = give_object;
    w.found = found;
    w.arg = arg;
    /* Servers disagree about a start that lies outside the prefix, so none is sent. */
    if (*after && text_starts_with(after, prefix))
        w.after = after;
    else if (strcmp(after, prefix) > 0)
        return CKPT_OK;
    return walk_all(&w);
}

static bool is_old(const struct walk *w, const char *time)
{
    int64_t made_ms = aws_parse_time(time);
    return made_ms != 0 && w->now_ms - made_ms >= w->age_ms;
}

static int remove_old_probe(struct walk *w, const char *key, const struct xml_node *entry)
{
    return is_old(w, xml_text(entry, "LastModified")) ? s3_remove(w->store, &key, 1, w->call)
                                                      : CKPT_OK;
}

static int abort_old_upload(struct walk *w, const char *key, const struct xml_node *entry)
{
    const char *id = xml_text(entry, "UploadId");
    /* Without an ID, the same request would remove the object of that name. */
    if (!id || !*id)
        return malformed(w, "lacks an upload's ID");
    return is_old(w, xml_text(entry, "Initiated")) ? s3_upload_abort(w->store, key, id, w->call)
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
