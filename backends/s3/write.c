/* Putting and removing objects, and making sure that the server keeps its side of a put. */
#include "backends/s3/checksum.h"
#include "backends/s3/internal.h"
#include "base/text.h"

#include <openssl/evp.h>
#include <string.h>

enum {
    LARGEST_SINGLE_PUT = 64 << 20, /* above a pack's size, as parts cost two more round trips */
    LARGEST_SIGNED_PUT = 1 << 20,
    PROBE_BYTES = 8,
    PROBE_POLL_MS = 20,
    MOST_KEYS_PER_REMOVAL = 1000
};

struct probe_key {
    char text[sizeof S3_PROBE + 2 * PROBE_BYTES];
};

static int name_probe(struct probe_key *out)
{
    uint8_t noise[PROBE_BYTES];
    TRY(random_fill(noise, sizeof noise));
    *out = (struct probe_key){S3_PROBE};
    text_from_bytes(out->text + strlen(S3_PROBE), noise, sizeof noise);
    return CKPT_OK;
}

static int put_whole(struct s3_store *store, const char *key, const ckpt_bytes *parts, size_t count,
                     bool if_absent, const struct checksum *crc, const ckpt_call *call)
{
    struct s3_exchange exchange = {.verb = "write",
                                   .key = key,
                                   .headers = {{"if-none-match", if_absent ? "*" : NULL},
                                               {CHECKSUM_HEADER, crc ? crc->base64 : NULL}},
                                   .has_checksum = crc != NULL,
                                   .puts_object = true,
                                   .http = {.method = "PUT", .parts = parts, .part_count = count}};
    int rc = s3_send(store, &exchange, call);
    rc = if_absent ? s3_mark_in_doubt(&exchange, rc) : rc;
    s3_exchange_free(&exchange);
    return rc;
}

static int remove_one(struct s3_store *store, const char *key, const ckpt_call *call)
{
    int rc = s3_do(
        store, &(struct s3_exchange){.verb = "remove", .key = key, .http.method = "DELETE"}, call);
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

/* Some servers accept If-None-Match and ignore it. Two writers could then both commit the same log
 * record, and one checkpoint would vanish. So overwrite a scratch object, and expect a refusal. */
static int probe_conditions(struct s3_store *store, const ckpt_call *call)
{
    struct probe_key key;
    TRY(name_probe(&key));
    TRY(put_whole(store, key.text, NULL, 0, false, NULL, call));
    struct failure outcome = {0};
    int rc = failure_keep(&outcome, put_whole(store, key.text, NULL, 0, true, NULL, call));
    remove_one(store, key.text, call); /* if this fails, cleanup has another go */

    if (rc == CKPT_OK || rc == CKPT_EUNSUPPORTED)
        return fail(CKPT_EUNSUPPORTED,
                    "cannot write to %s: its server %s conditional writes (If-None-Match), without "
                    "which two writers could overwrite each other; upgrade it, or use another",
                    store->address, rc == CKPT_OK ? "ignores" : "lacks");
    if (rc == CKPT_EEXISTS) {
        store->keeps_conditions = true;
        return CKPT_OK;
    }
    failure_raise(&outcome);
    return rc == CKPT_EUNKNOWN ? CKPT_ETEMPORARY : rc;
}

/* One thread probes while the others wait. Removing a second probe could empty the prefix, and so
 * make MinIO remove its folder, just as the first thread finishes an upload into it. */
int s3_check_conditions(struct s3_store *store, const ckpt_call *call)
{
    for (int64_t delay_ms = 2; !store->keeps_conditions;) {
        TRY(fork_check(store->owner));
        TRY(ckpt_call_check(call));
        if (!atomic_exchange(&store->probing, true)) {
            int rc = store->keeps_conditions ? CKPT_OK : probe_conditions(store, call);
            store->probing = false;
            return rc;
        }
        TRY(backoff_sleep(&delay_ms, PROBE_POLL_MS, NULL));
    }
    return CKPT_OK;
}

/* A checksum guards nothing unless the server looks at it, so send it a wrong one. Until it has
 * refused that, and on any server that does not, bodies are signed instead. */
static bool keeps_checksums(struct s3_store *store, const ckpt_call *call)
{
    struct probe_key key;
    if (atomic_exchange(&store->checksums_probed, true) || name_probe(&key) != CKPT_OK)
        return store->keeps_checksums;
    struct s3_exchange exchange = {
        .verb = "write",
        .key = key.text,
        .headers = {{CHECKSUM_HEADER, "AQIDBA=="}},
        .has_checksum = true,
        .http = {.method = "PUT", .parts = &(ckpt_bytes){"?", 1}, .part_count = 1}};
    if (s3_send(store, &exchange, call) == CKPT_OK)
        remove_one(store, key.text, call);
    store->keeps_checksums = strcmp(exchange.code, "BadDigest") == 0 ||
                             strcmp(exchange.code, "XAmzContentChecksumMismatch") == 0;
    s3_exchange_free(&exchange);
    return store->keeps_checksums;
}

int s3_put(void *self, const char *key, const ckpt_bytes *parts, size_t count, unsigned flags,
           const ckpt_call *call)
{
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].size;
    if (size > LARGEST_SINGLE_PUT)
        return s3_put_in_parts(self, key, parts, count, size, flags, call);
    if (flags & CKPT_PUT_IF_ABSENT)
        TRY(s3_check_conditions(self, call));
    struct checksum crc;
    bool summed = size > LARGEST_SIGNED_PUT && keeps_checksums(self, call) &&
                  checksum_compute(&crc, parts, count);
    return put_whole(self, key, parts, count, flags & CKPT_PUT_IF_ABSENT, summed ? &crc : NULL,
                     call);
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
    uint8_t md5[16], base64[25];
    TRY(buffer_status(list));
    if (!EVP_Digest(list->data, list->size, md5, NULL, EVP_md5(), NULL))
        return fail(CKPT_EUNSUPPORTED, "OpenSSL could not compute the MD5 that S3 asks for");
    EVP_EncodeBlock(base64, md5, sizeof md5);
    struct s3_exchange exchange = {
        .verb = "remove objects from",
        .query = {{"delete", ""}},
        .headers = {{"content-md5", (char *)base64}, {"content-type", "application/xml"}},
        .http = {.method = "POST", .parts = &(ckpt_bytes){list->data, list->size}, .part_count = 1},
        .expects = "DeleteResult"};
    int rc = s3_send(store, &exchange, call);
    if (rc == CKPT_OK)
        rc = check_removals(store, exchange.xml);
    s3_exchange_free(&exchange);
    return rc;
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
    return rc;
}

int s3_remove(void *self, const char *const *keys, size_t count, const ckpt_call *call)
{
    if (count == 1)
        return remove_one(self, keys[0], call);
    for (size_t done = 0; done < count; done += MOST_KEYS_PER_REMOVAL)
        TRY(remove_batch(self, keys + done, min_u64(count - done, MOST_KEYS_PER_REMOVAL), call));
    return CKPT_OK;
}
