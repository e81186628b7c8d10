/* The canonical request, and its signature. The path and query are encoded once, and the very same
 * text is signed and sent. */
#include "backends/s3/sigv4.h"

#include "base/text.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum {
    DIGEST_SIZE = 32,
    HEX_SIZE = 2 * DIGEST_SIZE + 1,
    MOST_HEADERS = AWS_MOST_PAIRS + 5
};

struct signer {
    const struct aws_request *request;
    const struct aws_keys *keys;
    char time[20], day[10], body_hash[HEX_SIZE];
    struct aws_pair headers[MOST_HEADERS];
    size_t header_count;
    struct buffer path, query, names, text, authorization;
};

static int sha256_hex(char out[HEX_SIZE], const ckpt_bytes *parts, size_t count)
{
    uint8_t digest[DIGEST_SIZE];
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool ok = context && EVP_DigestInit_ex(context, EVP_sha256(), NULL);
    for (size_t i = 0; ok && i < count; i++)
        ok = EVP_DigestUpdate(context, parts[i].data, parts[i].size);
    ok = ok && EVP_DigestFinal_ex(context, digest, NULL);
    EVP_MD_CTX_free(context);
    if (!ok)
        return fail(CKPT_ENOMEM, "OpenSSL could not compute a SHA-256");
    text_from_bytes(out, digest, sizeof digest);
    return CKPT_OK;
}

/* Our names are distinct and need no encoding, so this is also their order once encoded. */
static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct aws_pair *)a)->name, ((const struct aws_pair *)b)->name);
}

static size_t gather(struct aws_pair *out, const struct aws_pair *pairs, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; pairs && i < count; i++)
        if (pairs[i].name && pairs[i].value)
            out[kept++] = pairs[i];
    return kept;
}

void aws_encode_query(struct buffer *out, const struct aws_pair *pairs, size_t count)
{
    struct aws_pair sorted[MOST_HEADERS];
    count = gather(sorted, pairs, min_u64(count, COUNT_OF(sorted)));
    sort_items(sorted, count, sizeof *sorted, by_name);
    for (size_t i = 0; i < count; i++) {
        buffer_printf(out, "%s%s=", i ? "&" : "", sorted[i].name);
        url_encode(out, sorted[i].value);
    }
}

static void choose_headers(struct signer *s)
{
    const struct aws_pair always[] = {
        {"host", s->request->endpoint->host},
        {"x-amz-content-sha256", s->body_hash},
        {"x-amz-date", s->time},
        {"x-amz-security-token", *s->keys->token ? s->keys->token : NULL},
    };
    s->header_count = gather(s->headers, always, COUNT_OF(always));
    s->header_count += gather(s->headers + s->header_count, s->request->headers, AWS_MOST_PAIRS);
    sort_items(s->headers, s->header_count, sizeof *s->headers, by_name);
}

static int hash_canonical_request(char out[HEX_SIZE], struct signer *s, const char *method)
{
    buffer_printf(&s->text, "%s\n%s\n%s\n", method, buffer_text(&s->path), buffer_text(&s->query));
    for (size_t i = 0; i < s->header_count; i++) {
        buffer_printf(&s->text, "%s:%s\n", s->headers[i].name, s->headers[i].value);
        buffer_printf(&s->names, "%s%s", i ? ";" : "", s->headers[i].name);
    }
    buffer_printf(&s->text, "\n%s\n%s", buffer_text(&s->names), s->body_hash);
    TRY(buffer_status(&s->names));
    TRY(buffer_status(&s->text));
    return sha256_hex(out, &(ckpt_bytes){s->text.data, s->text.size}, 1);
}

static int authorize(struct signer *s, const char *method)
{
    const char *region = s->request->region->name, *service = s->request->service;
    char hash[HEX_SIZE], scope[128], statement[256];
    TRY(hash_canonical_request(hash, s, method));
    snprintf(scope, sizeof scope, "%s/%s/%s/aws4_request", s->day, region, service);
    snprintf(statement, sizeof statement, "AWS4-HMAC-SHA256\n%s\n%s\n%s", s->time, scope, hash);

    uint8_t key[sizeof s->keys->secret + 4], next[DIGEST_SIZE];
    int key_size = snprintf((char *)key, sizeof key, "AWS4%s", s->keys->secret);
    const char *const steps[] = {s->day, region, service, "aws4_request", statement};
    for (size_t i = 0; i < COUNT_OF(steps); i++, key_size = DIGEST_SIZE) {
        if (!HMAC(EVP_sha256(), key, key_size, (const uint8_t *)steps[i], strlen(steps[i]), next,
                  NULL))
            return fail(CKPT_ENOMEM, "OpenSSL could not compute an HMAC");
        memcpy(key, next, sizeof next);
    }
    buffer_printf(&s->authorization,
                  "AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s", s->keys->id,
                  scope, buffer_text(&s->names), text_from_bytes(hash, key, DIGEST_SIZE));
    s->headers[s->header_count++] =
        (struct aws_pair){"authorization", buffer_text(&s->authorization)};
    return buffer_status(&s->authorization);
}

static int build_target(struct signer *s)
{
    const struct aws_request *request = s->request;
    buffer_printf(&s->path, "%s", request->endpoint->path);
    if (request->path || s->path.size == 0)
        buffer_printf(&s->path, "/");
    url_encode_path(&s->path, request->path ? request->path : "");
    aws_encode_query(&s->query, request->query, AWS_MOST_PAIRS);
    TRY(buffer_status(&s->path));
    return buffer_status(&s->query);
}

static int sign(struct signer *s, struct http_request *http, struct arena *memory)
{
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    strftime(s->time, sizeof s->time, "%Y%m%dT%H%M%SZ", &now);
    strftime(s->day, sizeof s->day, "%Y%m%d", &now);
    TRY(build_target(s));
    if (s->request->has_checksum)
        snprintf(s->body_hash, sizeof s->body_hash, "UNSIGNED-PAYLOAD");
    else
        TRY(sha256_hex(s->body_hash, http->parts, http->part_count));
    choose_headers(s);
    if (*s->keys->id)
        TRY(authorize(s, http->method));

    const struct aws_endpoint *endpoint = s->request->endpoint;
    const char **lines = arena_alloc(memory, s->header_count, sizeof *lines);
    http->url =
        arena_format(memory, "%s://%s%s%s%s", endpoint->scheme, endpoint->host,
                     buffer_text(&s->path), s->query.size ? "?" : "", buffer_text(&s->query));
    if (!lines || !http->url)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < s->header_count; i++)
        if (!(lines[i] = arena_format(memory, "%s: %s", s->headers[i].name, s->headers[i].value)))
            return CKPT_ENOMEM;
    http->headers = lines;
    http->header_count = s->header_count;
    return CKPT_OK;
}

int aws_sign(struct http_request *http, struct arena *memory, const struct aws_request *request,
             const struct aws_keys *keys)
{
    struct signer s = {.request = request, .keys = keys};
    int rc = sign(&s, http, memory);
    struct buffer *const used[] = {&s.path, &s.query, &s.names, &s.text, &s.authorization};
    for (size_t i = 0; i < COUNT_OF(used); i++)
        buffer_free(used[i]);
    return rc;
}

const char *aws_without_secrets(const char *text, const struct aws_keys *keys)
{
    bool tells = text && ((*keys->secret && strstr(text, keys->secret)) ||
                          (*keys->token && strstr(text, keys->token)));
    return text && !tells ? text : "";
}
