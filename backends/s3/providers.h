/* The places that hand out credentials. Each failure says which one failed, and never quotes it. */
#ifndef BACKENDS_S3_PROVIDERS_H
#define BACKENDS_S3_PROVIDERS_H

#include "backends/s3/sigv4.h"

/* One search for credentials. */
typedef struct aws_search {
    aws_settings settings; /* its memory serves the whole search */
    http_pool *pool;
    const ckpt_call *call;
} aws_search;

/* Checks and copies keys. `token` and `expiration` may be NULL. */
int aws_keys_set(aws_keys *out, const char *id, const char *secret, const char *token,
                 const char *expiration);

/* `is_process` asks for the form that a credential_process prints. */
int aws_keys_from_json(aws_keys *out, const buffer *json, bool is_process);

/* Runs a command line, split into words as a shell would, but with no shell. */
int aws_keys_from_process(aws_keys *out, aws_search *search, const char *command);

typedef struct aws_role {
    const char *arn;
    const char *session_name, *external_id, *duration_seconds; /* may be NULL */
    const char *token_file; /* for a web identity; otherwise `source` asks for the role */
    const aws_keys *source;
} aws_role;

int aws_keys_from_role(aws_keys *out, aws_search *search, const aws_role *role);

/* These give CKPT_ENOTFOUND if this is no container, or no instance with a role. */
int aws_keys_from_container(aws_keys *out, aws_search *search);
int aws_keys_from_instance(aws_keys *out, aws_search *search);

#endif
