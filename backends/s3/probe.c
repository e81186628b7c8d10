/* Making sure, on scratch objects, that the server keeps its side of a put. */
#include "backends/s3/internal.h"
#include "base/text.h"

#include <string.h>

enum {
    PROBE_BYTES = 8,
    PROBE_POLL_MS = 20,
    REMOVAL_RETRY_MS = 2000
};

/* Each step is retried by itself, since a server may allow only one write a second to a key. */
struct probe {
    struct s3_store *store;
    char key[sizeof S3_PROBE + 2 * PROBE_BYTES];
    bool if_absent;
};

struct s3_exchange s3_put_exchange(const char *key, const ckpt_bytes *parts, size_t count,
                                   bool if_absent)
{
    return (struct s3_exchange){.verb = "write",
                                .key = key,
                                .headers = {{"if-none-match", if_absent ? "*" : NULL}},
                                .creates_object = true,
                                .puts_object = true,
                                .http = {.method = "PUT", .parts = parts, .part_count = count}};
}

static int name_probe(struct probe *out, struct s3_store *store)
{
    uint8_t noise[PROBE_BYTES];
    TRY(random_fill(noise, sizeof noise));
    *out = (struct probe){.store = store, .key = S3_PROBE};
    text_from_bytes(out->key + strlen(S3_PROBE), noise, sizeof noise);
    return CKPT_OK;
}

static int attempt_write(void *arg, const ckpt_call *call)
{
    const struct probe *probe = arg;
    struct s3_exchange exchange = s3_put_exchange(probe->key, NULL, 0, probe->if_absent);
    int rc = s3_send(probe->store, &exchange, call);
    if (http_header(&exchange.response, "x-amz-version-id"))
        probe->store->probe_had_version = true;
    s3_exchange_free(&exchange);
    return rc;
}

/* If this fails, cleanup has another go. */
static int attempt_removal(void *arg, const ckpt_call *call)
{
    const struct probe *probe = arg;
    return s3_remove(probe->store, &(const char *){probe->key}, 1, call);
}

/* Some servers accept If-None-Match and ignore it. Two writers could then both commit the same log
 * record, and one checkpoint would vanish. So overwrite a scratch object, and expect a refusal. */
static int probe_conditions(struct s3_store *store, const ckpt_call *call)
{
    struct probe probe;
    TRY(name_probe(&probe, store));
    TRY(attempt_write(&probe, call));
    probe.if_absent = true;
    struct failure outcome = {0};
    int rc = failure_keep(&outcome, s3_retry(attempt_write, &probe, S3_RETRY_MS, call));
    s3_retry(attempt_removal, &probe, REMOVAL_RETRY_MS, call);
    if (rc != CKPT_OK && rc != CKPT_EEXISTS && rc != CKPT_EUNSUPPORTED)
        return failure_raise(&outcome);
    store->conditions = rc == CKPT_EEXISTS ? CONDITIONS_KEPT
                        : rc == CKPT_OK    ? CONDITIONS_IGNORED
                                           : CONDITIONS_REFUSED;
    return CKPT_OK;
}

static int refuse_store(const struct s3_store *store, bool ignores)
{
    return fail(CKPT_EUNSUPPORTED,
                "cannot write to %s: its server %s conditional writes (If-None-Match), without "
                "which two writers could overwrite each other. Keep the store in a folder or on "
                "another server%s, and put plain files here with `chunkpoint export`; or copy an "
                "idle store's folder here, where it can be read",
                store->address, ignores ? "ignores" : "lacks",
                ignores && store->shows_versions ? " (on Ceph, in a bucket without versioning)"
                                                 : "");
}

/* One thread probes while the others wait. Removing a second probe could empty the prefix, and so
 * make MinIO remove its folder, just as the first thread finishes an upload into it. */
int s3_check_conditions(struct s3_store *store, const ckpt_call *call)
{
    enum s3_conditions verdict;
    for (int64_t delay_ms = 2; (verdict = store->conditions) == CONDITIONS_UNTRIED;) {
        TRY(fork_check(store->owner));
        TRY(ckpt_call_check(call));
        if (atomic_exchange(&store->probing, true)) {
            TRY(backoff_sleep(&delay_ms, PROBE_POLL_MS, NULL));
            continue;
        }
        int rc = store->conditions == CONDITIONS_UNTRIED ? probe_conditions(store, call) : CKPT_OK;
        store->probing = false;
        TRY(rc);
    }
    return verdict == CONDITIONS_KEPT ? CKPT_OK
                                      : refuse_store(store, verdict == CONDITIONS_IGNORED);
}

/* A checksum guards nothing unless the server looks at it, so send it a wrong one. Until it has
 * refused that, and on any server that does not, bodies are signed instead. */
bool s3_keeps_checksums(struct s3_store *store, const ckpt_call *call)
{
    struct probe probe;
    if (atomic_exchange(&store->checksums_probed, true) || name_probe(&probe, store) != CKPT_OK)
        return store->keeps_checksums;
    const ckpt_bytes body = {"?", 1};
    struct s3_exchange exchange = s3_put_exchange(probe.key, &body, 1, false);
    exchange.checksum = (struct s3_checksum){CHECKSUM_CRC_HEADER, "AQIDBA=="};
    exchange.is_unsigned = true;
    exchange.puts_object = false; /* a denial is not worth waiting out */
    if (s3_send(store, &exchange, call) == CKPT_OK)
        s3_retry(attempt_removal, &probe, REMOVAL_RETRY_MS, call);
    store->keeps_checksums = strcmp(exchange.code, "BadDigest") == 0 ||
                             strcmp(exchange.code, "XAmzContentChecksumMismatch") == 0;
    s3_exchange_free(&exchange);
    return store->keeps_checksums;
}
