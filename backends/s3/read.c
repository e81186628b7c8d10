/* Reading an object's bytes, size and version. */
#include "backends/s3/internal.h"

#include <string.h>
#include <xxhash.h>

/* A range that starts at or past the end is no error: there is just nothing in it. */
static int read_range(struct s3_store *store, struct s3_exchange *exchange, const ckpt_call *call)
{
    exchange->verb = "read";
    exchange->http.method = "GET";
    int rc = s3_send(store, exchange, call);
    if (rc != CKPT_EIO || exchange->response.status != 416)
        return rc;
    exchange->response.object_size = 0;
    return CKPT_OK;
}

int s3_peek(struct s3_store *store, struct s3_exchange *exchange, const char *key,
            const ckpt_call *call)
{
    *exchange = (struct s3_exchange){.key = key, .http.range_size = 1};
    return read_range(store, exchange, call);
}

int s3_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    struct s3_store *store = self;
    struct s3_exchange exchange;
    int rc = s3_peek(store, &exchange, key, call);
    *size = exchange.response.object_size;
    s3_exchange_free(&exchange);
    if (rc == CKPT_OK && *size == UINT64_MAX)
        return fail(CKPT_EIO, "the server does not give the size of %s/%s", store->address, key);
    return rc;
}

int s3_version(void *self, const char *key, uint64_t *version, const ckpt_call *call)
{
    struct s3_exchange exchange;
    int rc = s3_peek(self, &exchange, key, call);
    const char *etag =
        exchange.response.object_size ? http_header(&exchange.response, "ETag") : NULL;
    *version = XXH3_64bits_withSeed(etag, etag ? strlen(etag) : 0, exchange.response.object_size);
    s3_exchange_free(&exchange);
    return rc;
}

int s3_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size, size_t *got,
           const ckpt_call *call)
{
    uint64_t whole;
    *got = 0;
    if (size == 0 || offset >= INT64_MAX)
        return s3_stat(self, key, &whole, call);
    struct s3_exchange exchange = {
        .key = key, .http = {.range_offset = offset, .range_size = size, .memory = bytes}};
    int rc = read_range(self, &exchange, call);
    if (rc == CKPT_OK)
        *got = exchange.response.delivered;
    s3_exchange_free(&exchange);
    return rc;
}
