/* Removing objects. */
#include "backends/s3/internal.h"
#include "base/text.h"

enum {
    MOST_KEYS_PER_REMOVAL = 1000
};

static int remove_one(struct s3_store *store, const char *key, const ckpt_call *call)
{
    int rc = s3_do(
        store, &(struct s3_exchange){.verb = "remove", .key = key, .http.method = "DELETE"}, call);
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

/* The reply is a 200 that lists the keys which could not be removed. */
static int check_removals(const struct s3_store *store, const struct xml_node *result)
{
    for (const struct xml_node *error = xml_child(result, "Error"); error;
         error = xml_next(error)) {
        int rc = s3_explain(store, 200, error, NULL);
        const char *key = xml_text(error, "Key");
        if (rc != CKPT_ENOTFOUND)
            return fail_within(rc, "cannot remove s3://%s/%s", store->bucket, key ? key : "");
    }
    return CKPT_OK;
}

static int send_removals(struct s3_store *store, const struct buffer *list, const ckpt_call *call)
{
    TRY(buffer_status(list));
    struct s3_exchange exchange = {
        .verb = "remove objects from",
        .query = {{"delete", ""}},
        .headers = {{"content-type", "application/xml"}},
        .http = {.method = "POST", .parts = &(ckpt_bytes){list->data, list->size}, .part_count = 1},
        .expects = "DeleteResult"};
    checksum_portable(&exchange.checksum, exchange.http.parts, 1);
    int rc = s3_send(store, &exchange, call);
    if (rc == CKPT_OK)
        rc = check_removals(store, exchange.xml);
    s3_exchange_free(&exchange);
    return rc;
}

/* For a server without DeleteObjects, such as Google's. */
static int remove_each(struct s3_store *store, const char *const *keys, size_t count,
                       const ckpt_call *call)
{
    for (size_t i = 0; i < count; i++)
        TRY(remove_one(store, keys[i], call));
    return CKPT_OK;
}

static int remove_batch(struct s3_store *store, const char *const *keys, size_t count,
                        const ckpt_call *call)
{
    struct buffer list = {0}, name = {0};
    size_t listed = 0;
    int rc = CKPT_OK;
    buffer_printf(&list, "<Delete><Quiet>true</Quiet>");
    for (size_t i = 0; i < count && rc == CKPT_OK; i++) {
        name.size = 0;
        buffer_printf(&name, "%s%s", store->root, keys[i]);
        rc = buffer_status(&name);
        if (rc == CKPT_OK && text_has_control(buffer_text(&name))) { /* XML cannot carry those */
            rc = remove_one(store, keys[i], call);
            continue;
        }
        buffer_printf(&list, "<Object>");
        xml_put(&list, "Key", buffer_text(&name));
        buffer_printf(&list, "</Object>");
        listed++;
    }
    buffer_printf(&list, "</Delete>");
    if (rc == CKPT_OK && listed > 0)
        rc = send_removals(store, &list, call);
    buffer_free(&list);
    buffer_free(&name);
    return rc == CKPT_EUNSUPPORTED ? remove_each(store, keys, count, call) : rc;
}

int s3_remove(void *self, const char *const *keys, size_t count, const ckpt_call *call)
{
    if (count == 1)
        return remove_one(self, keys[0], call);
    for (size_t done = 0; done < count; done += MOST_KEYS_PER_REMOVAL)
        TRY(remove_batch(self, keys + done, min_u64(count - done, MOST_KEYS_PER_REMOVAL), call));
    return CKPT_OK;
}
