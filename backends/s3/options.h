/* What a user asks of a bucket: encryption, a storage class, and who pays. */
#ifndef BACKENDS_S3_OPTIONS_H
#define BACKENDS_S3_OPTIONS_H

#include "backends/s3/settings.h"

/* The values of their headers, or NULL. They last as long as the settings. */
struct s3_options {
    const char *encryption, *kms_key, *storage_class, *payer;
};

int s3_options_read(struct s3_options *out, const struct aws_settings *settings,
                    const char *bucket);

#endif
