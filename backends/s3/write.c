/* Putting objects. */
#include "backends/s3/internal.h"

enum {
    LARGEST_SINGLE_PUT = 64 << 20 /* above a pack's size, as parts cost two more round trips */
};

static int put_if_absent(struct s3_store *store, struct s3_exchange *exchange, unsigned flags,
                         const ckpt_call *call)
{
    if (!(flags & CKPT_PUT_BEST_EFFORT))
        TRY(s3_check_conditions(store, call));
    int rc = s3_mark_in_doubt(exchange, s3_send(store, exchange, call));
    /* Versioning has been turned on since the probe, and with it Ceph ignores conditions. */
    if (http_header(&exchange->response, "x-amz-version-id") &&
        !atomic_exchange(&store->probe_had_version, true))
        store->conditions = CONDITIONS_UNTRIED;
    return rc;
}

int s3_put(void *self, const char *key, const ckpt_bytes *parts, size_t count, unsigned flags,
           const ckpt_call *call)
{
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].size;
    /* The probe vouches for a condition on a PUT alone. */
    bool if_absent = flags & CKPT_PUT_IF_ABSENT;
    if (size > LARGEST_SINGLE_PUT && !if_absent)
        return s3_put_in_parts(self, key, parts, count, size, call);
    struct s3_exchange exchange = s3_put_exchange(key, parts, count, if_absent);
    exchange.is_unsigned =
        size > S3_SMALL_BODY && checksum_crc_is_fast() && s3_keeps_checksums(self, call);
    if (exchange.is_unsigned)
        checksum_crc(&exchange.checksum, parts, count);
    int rc =
        if_absent ? put_if_absent(self, &exchange, flags, call) : s3_send(self, &exchange, call);
    s3_exchange_free(&exchange);
    return rc;
}
