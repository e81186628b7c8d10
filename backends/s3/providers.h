/* The places that hand out credentials. Each failure says which one failed, and never quotes it. */
#ifndef BACKENDS_S3_PROVIDERS_H
#define BACKENDS_S3_PROVIDERS_H

#include "backends/s3/sigv4.h"

/* One search for credentials. */
struct aws_search {
    struct aws_settings settings; /* its memory serves the whole search */
    struct http_pool *pool;
    const ckpt_call *call;
};

/* Checks and copies keys. `token` and `expiration` may be NULL. */
int aws_keys_set(struct aws_keys *out, const char *id, const char *secret, const char *token,
                 const char *expiration);

/* `is_process` asks for the form that a credential_process prints. */
int aws_keys_from_json(struct aws_keys *out, const struct buffer *json, bool is_process);

/* Runs a command line, split into words as a shell would, but with no shell. */
int aws_keys_from_process(struct aws_keys *out, struct aws_search *search, const char *command);

struct aws_role {
    const char *arn;
    const char *session_name, *external_id, *duration_seconds; /* may be NULL */
    const char *token_file; /* for a web identity; otherwise `source` asks for the role */
    const struct aws_keys *source;
};

int aws_keys_from_role(struct aws_keys *out, struct aws_search *search,
                       const struct aws_role *role);

/* These give CKPT_ENOTFOUND if this is no container, or no instance with a role. */
int aws_keys_from_container(struct aws_keys *out, struct aws_search *search);
int aws_keys_from_instance(struct aws_keys *out, struct aws_search *search);

#endif
