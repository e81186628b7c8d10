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

static void choose_headers(struct signer *signer)
{
    const struct aws_pair always[] = {
        {"host", signer->request->endpoint->host},
        {"x-amz-content-sha256", signer->body_hash},
        {"x-amz-date", signer->time},
        {"x-amz-security-token", *signer->keys->token ? signer->keys->token : NULL},
    };
    signer->header_count = gather(signer->headers, always, COUNT_OF(always));
    signer->header_count +=
        gather(signer->headers + signer->header_count, signer->request->headers, AWS_MOST_PAIRS);
    sort_items(signer->headers, signer->header_count, sizeof *signer->headers, by_name);
}

static int hash_canonical_request(char out[HEX_SIZE], struct signer *signer, const char *method)
{
    buffer_printf(&signer->text, "%s\n%s\n%s\n", method, buffer_text(&signer->path),
                  buffer_text(&signer->query));
    for (size_t i = 0; i < signer->header_count; i++) {
        buffer_printf(&signer->text, "%s:%s\n", signer->headers[i].name, signer->headers[i].value);
        buffer_printf(&signer->names, "%s%s", i ? ";" : "", signer->headers[i].name);
    }
    buffer_printf(&signer->text, "\n%s\n%s", buffer_text(&signer->names), signer->body_hash);
    TRY(buffer_status(&signer->names));
    TRY(buffer_status(&signer->text));
    return sha256_hex(out, &(ckpt_bytes){signer->text.data, signer->text.size}, 1);
}

static int authorize(struct signer *signer, const char *method)
{
    const char *region = signer->request->region->name, *service = signer->request->service;
    char hash[HEX_SIZE], scope[128], statement[256];
    TRY(hash_canonical_request(hash, signer, method));
    snprintf(scope, sizeof scope, "%s/%s/%s/aws4_request", signer->day, region, service);
    snprintf(statement, sizeof statement, "AWS4-HMAC-SHA256\n%s\n%s\n%s", signer->time, scope,
             hash);

    uint8_t key[sizeof signer->keys->secret + 4], next[DIGEST_SIZE];
    int key_size = snprintf((char *)key, sizeof key, "AWS4%s", signer->keys->secret);
    const char *const steps[] = {signer->day, region, service, "aws4_request", statement};
    for (size_t i = 0; i < COUNT_OF(steps); i++, key_size = DIGEST_SIZE) {
        if (!HMAC(EVP_sha256(), key, key_size, (const uint8_t *)steps[i], strlen(steps[i]), next,
                  NULL))
            return fail(CKPT_ENOMEM, "OpenSSL could not compute an HMAC");
        memcpy(key, next, sizeof next);
    }
    buffer_printf(&signer->authorization,
                  "AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                  signer->keys->id, scope, buffer_text(&signer->names),
                  text_from_bytes(hash, key, DIGEST_SIZE));
    signer->headers[signer->header_count++] =
        (struct aws_pair){"authorization", buffer_text(&signer->authorization)};
    return buffer_status(&signer->authorization);
}

static int build_target(struct signer *signer)
{
    const struct aws_request *request = signer->request;
    buffer_printf(&signer->path, "%s", request->endpoint->path);
    if (request->path || signer->path.size == 0)
        buffer_printf(&signer->path, "/");
    url_encode_path(&signer->path, request->path ? request->path : "");
    aws_encode_query(&signer->query, request->query, AWS_MOST_PAIRS);
    TRY(buffer_status(&signer->path));
    return buffer_status(&signer->query);
}

static int sign(struct signer *signer, struct http_request *http, struct arena *arena)
{
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    strftime(signer->time, sizeof signer->time, "%Y%m%dT%H%M%SZ", &now);
    strftime(signer->day, sizeof signer->day, "%Y%m%d", &now);
    TRY(build_target(signer));
    if (signer->request->has_checksum)
        snprintf(signer->body_hash, sizeof signer->body_hash, "UNSIGNED-PAYLOAD");
    else
        TRY(sha256_hex(signer->body_hash, http->parts, http->part_count));
    choose_headers(signer);
    if (*signer->keys->id)
        TRY(authorize(signer, http->method));

    const struct aws_endpoint *endpoint = signer->request->endpoint;
    const char **lines = arena_alloc(arena, signer->header_count, sizeof *lines);
    http->url = arena_format(arena, "%s://%s%s%s%s", endpoint->scheme, endpoint->host,
                             buffer_text(&signer->path), signer->query.size ? "?" : "",
                             buffer_text(&signer->query));
    if (!lines || !http->url)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < signer->header_count; i++)
        if (!(lines[i] =
                  arena_format(arena, "%s: %s", signer->headers[i].name, signer->headers[i].value)))
            return CKPT_ENOMEM;
    http->headers = lines;
    http->header_count = signer->header_count;
    return CKPT_OK;
}

int aws_sign(struct http_request *http, struct arena *arena, const struct aws_request *request,
             const struct aws_keys *keys)
{
    struct signer signer = {.request = request, .keys = keys};
    int rc = sign(&signer, http, arena);
    struct buffer *const used[] = {&signer.path, &signer.query, &signer.names, &signer.text,
                                   &signer.authorization};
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
