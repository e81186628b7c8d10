/* The credentials of one store: found when first needed, and renewed before they expire. */
#ifndef BACKENDS_S3_CREDENTIALS_H
#define BACKENDS_S3_CREDENTIALS_H

#include "backends/s3/sigv4.h"

#include <pthread.h>

struct aws_credentials {
    const struct aws_settings *settings;
    struct http_pool *pool;

    pthread_mutex_t lock;
    struct aws_keys keys; /* anonymous if none were found */
    int64_t renew_ms;     /* since 1970 */
    bool renewing;
};

void aws_credentials_init(struct aws_credentials *credentials, const struct aws_settings *settings,
                          struct http_pool *pool);
void aws_credentials_free(struct aws_credentials *credentials);

int aws_credentials_get(struct aws_keys *out, struct aws_credentials *credentials,
                        const ckpt_call *call);

/* The server refused `keys`. If they are still the current ones, the next get searches again. */
void aws_credentials_reject(struct aws_credentials *credentials, const struct aws_keys *keys);

bool aws_keys_equal(const struct aws_keys *a, const struct aws_keys *b);

#endif
