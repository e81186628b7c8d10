/* Where requests go: the region, endpoint overrides, and AWS's own host names. */
#ifndef BACKENDS_S3_ENDPOINT_H
#define BACKENDS_S3_ENDPOINT_H

#include "backends/s3/settings.h"

struct aws_endpoint {
    const char *scheme;
    const char *name; /* the host's */
    const char *host; /* the name, with the port unless that is the scheme's usual one */
    const char *path; /* encoded, without a final slash */
    bool is_overridden;
};

struct aws_region {
    char name[64];
};

/* False unless `name` is fit to be part of a host name. */
bool aws_region_parse(struct aws_region *out, const char *name);
int aws_region_choose(struct aws_region *out, const struct aws_settings *settings);

/* `setting` names the source of `url` in a message. */
int aws_endpoint_parse(struct aws_endpoint *out, struct arena *arena, const char *url,
                       const char *setting);

/* `service` is "s3" or "sts". */
int aws_endpoint_choose(struct aws_endpoint *out, struct arena *arena,
                        const struct aws_settings *settings, const char *service,
                        const struct aws_region *region);

/* S3's endpoint, with the bucket in its host or its path as the addressing style says. */
int aws_endpoint_of_bucket(struct aws_endpoint *out, struct arena *arena,
                           const struct aws_settings *settings, const char *bucket,
                           const struct aws_region *region);

#endif
