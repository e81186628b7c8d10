/* The credentials of one store: found when first needed, and renewed before they expire. */
#ifndef BACKENDS_S3_CREDENTIALS_H
#define BACKENDS_S3_CREDENTIALS_H

#include "backends/s3/sigv4.h"

#include <pthread.h>

typedef struct aws_credentials {
    const aws_settings *settings;
    http_pool *pool;

    pthread_mutex_t lock;
    aws_keys keys;    /* anonymous if none were found */
    int64_t renew_ms; /* since 1970 */
    bool renewing;
} aws_credentials;

void aws_credentials_init(aws_credentials *self, const aws_settings *settings, http_pool *pool);
void aws_credentials_free(aws_credentials *self);

int aws_credentials_get(aws_keys *out, aws_credentials *self, const ckpt_call *call);

/* The server refused `keys`. If they are still the current ones, the next get searches again. */
void aws_credentials_reject(aws_credentials *self, const aws_keys *keys);

bool aws_keys_equal(const aws_keys *a, const aws_keys *b);

#endif
