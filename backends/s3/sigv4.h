/* Signing requests with AWS Signature Version 4. libcurl's own signing is wrong before 8.x. */
#ifndef BACKENDS_S3_SIGV4_H
#define BACKENDS_S3_SIGV4_H

#include "backends/http/http.h"
#include "backends/s3/endpoint.h"

struct aws_keys {
    char id[256]; /* empty for anonymous requests */
    char secret[256];
    char token[8192];
    int64_t expires_ms; /* since 1970; 0 for never */
};

/* One whose name or value is NULL is left out. */
struct aws_pair {
    const char *name, *value;
};

enum {
    AWS_MOST_PAIRS = 8
};

struct aws_request {
    const char *service;
    const struct aws_endpoint *endpoint;
    const struct aws_region *region;
    const char *path; /* not encoded; follows the endpoint's path and a slash; may be NULL */
    const struct aws_pair *query;   /* AWS_MOST_PAIRS of them, not encoded; or NULL */
    const struct aws_pair *headers; /* likewise, with lower-case names */
    bool has_checksum;              /* a header guards the body, so the signature need not */
};

/* Sets the URL and headers of `http`, whose method and body are set already. Unless there is
 * a checksum, the signature covers the body, so a server refuses one that was damaged. */
int aws_sign(struct http_request *http, struct arena *arena, const struct aws_request *request,
             const struct aws_keys *keys);

/* Appends the pairs encoded and sorted, joined by '&'. */
void aws_encode_query(struct buffer *out, const struct aws_pair *pairs, size_t count);

/* A server's words, unless they quote the secret or the token. */
const char *aws_without_secrets(const char *text, const struct aws_keys *keys);

#endif
