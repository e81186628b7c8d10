/* Choosing endpoints in the order that the AWS tools do. */
#include "backends/s3/endpoint.h"

#include "base/text.h"

#include <curl/curl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define HOST_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

bool aws_region_parse(struct aws_region *out, const char *name)
{
    if (!name || !*name || strlen(name) >= sizeof out->name ||
        name[strspn(name, HOST_LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ_")])
        return false;
    memcpy(out->name, name, strlen(name) + 1);
    return true;
}

int aws_region_choose(struct aws_region *out, const struct aws_settings *settings)
{
    const char *name = aws_env(settings, "AWS_REGION");
    name = name ? name : aws_setting(settings, "AWS_DEFAULT_REGION", "region");
    if (aws_region_parse(out, name ? name : "us-east-1"))
        return CKPT_OK;
    return fail(CKPT_EINVAL, "'%s' is not an AWS region: set AWS_REGION to one such as us-east-1",
                name);
}

static char *url_part(struct arena *arena, CURLU *url, CURLUPart which, unsigned flags)
{
    char *part = NULL;
    curl_url_get(url, which, &part, flags);
    char *copy = arena_strdup(arena, part ? part : "");
    curl_free(part);
    return copy;
}

static int split_url(struct aws_endpoint *out, struct arena *arena, CURLU *url)
{
    const char *user = url_part(arena, url, CURLUPART_USER, 0);
    const char *query = url_part(arena, url, CURLUPART_QUERY, 0);
    const char *port = url_part(arena, url, CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
    char *path = url_part(arena, url, CURLUPART_PATH, 0);
    out->scheme = url_part(arena, url, CURLUPART_SCHEME, 0);
    out->name = url_part(arena, url, CURLUPART_HOST, 0);
    if (!user || !query || !port || !path || !out->scheme || !out->name)
        return CKPT_ENOMEM;
    if (*user || *query || (strcmp(out->scheme, "http") != 0 && strcmp(out->scheme, "https") != 0))
        return CKPT_EINVAL;
    for (size_t size = strlen(path); size > 0 && path[size - 1] == '/';)
        path[--size] = 0;
    out->path = path;
    out->host = arena_format(arena, "%s%s%s", out->name, *port ? ":" : "", port);
    return out->host ? CKPT_OK : CKPT_ENOMEM;
}

int aws_endpoint_parse(struct aws_endpoint *out, struct arena *arena, const char *url,
                       const char *setting)
{
    *out = (struct aws_endpoint){.is_overridden = true};
    CURLU *parsed = curl_url();
    if (!parsed)
        return fail(CKPT_ENOMEM, "libcurl is out of memory");
    bool valid = curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK;
    int rc = valid ? split_url(out, arena, parsed) : CKPT_EINVAL;
    curl_url_cleanup(parsed);
    if (rc != CKPT_EINVAL)
        return rc;
    return fail(rc, "%s must look like https://HOST[:PORT], with no user, password or query",
                setting);
}

static const char *find_override(const struct aws_settings *settings, const char *service)
{
    if (aws_is_true(aws_setting(settings, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                                "ignore_configured_endpoint_urls")))
        return NULL;
    char variable[32], nested[32];
    snprintf(variable, sizeof variable, "AWS_ENDPOINT_URL_%s", service); /* names ignore case */
    snprintf(nested, sizeof nested, "%s.endpoint_url", service);
    const char *services = aws_lookup(settings, "profile", settings->profile, "services");
    const char *const urls[] = {
        aws_env(settings, variable),
        aws_env(settings, "AWS_ENDPOINT_URL"),
        services ? aws_lookup(settings, "services", services, nested) : NULL,
        aws_lookup(settings, "profile", settings->profile, "endpoint_url"),
        /* Many providers' guides put it here, for a plugin of the first AWS command line. */
        aws_lookup(settings, "profile", settings->profile, nested),
    };
    for (size_t i = 0; i < COUNT_OF(urls); i++)
        if (urls[i])
            return urls[i];
    return NULL;
}

/* Some groups of regions, AWS's partitions, have a domain of their own. */
static const char *domain_of(const struct aws_region *region)
{
    static const char *const domains[][2] = {
        {"cn-", "amazonaws.com.cn"},    {"eusc-", "amazonaws.eu"},
        {"us-iso-", "c2s.ic.gov"},      {"us-isob-", "sc2s.sgov.gov"},
        {"us-isof-", "csp.hci.ic.gov"}, {"eu-isoe-", "cloud.adc-e.uk"},
    };
    for (size_t i = 0; i < COUNT_OF(domains); i++)
        if (text_starts_with(region->name, domains[i][0]))
            return domains[i][1];
    return "amazonaws.com";
}

int aws_endpoint_choose(struct aws_endpoint *out, struct arena *arena,
                        const struct aws_settings *settings, const char *service,
                        const struct aws_region *region)
{
    const char *url = find_override(settings, service);
    if (url)
        return aws_endpoint_parse(out, arena, url,
                                  "the endpoint (AWS_ENDPOINT_URL or endpoint_url)");
    bool fips = aws_is_true(aws_setting(settings, "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint"));
    bool dual =
        strcmp(service, "s3") == 0 &&
        aws_is_true(aws_setting(settings, "AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint"));
    const char *host = arena_format(arena, "%s%s%s.%s.%s", service, fips ? "-fips" : "",
                                    dual ? ".dualstack" : "", region->name, domain_of(region));
    *out = (struct aws_endpoint){.scheme = "https", .name = host, .host = host, .path = ""};
    return host ? CKPT_OK : CKPT_ENOMEM;
}

int aws_endpoint_of_bucket(struct aws_endpoint *out, struct arena *arena,
                           const struct aws_settings *settings, const char *bucket,
                           const struct aws_region *region)
{
    TRY(aws_endpoint_choose(out, arena, settings, "s3", region));
    const char *style = aws_setting(settings, "AWS_S3_ADDRESSING_STYLE", "s3.addressing_style");
    bool in_host = style && strcasecmp(style, "virtual") == 0;
    /* A dot in the bucket's name would not match AWS's wildcard certificate. */
    if (!style || strcasecmp(style, "auto") == 0)
        in_host = !out->is_overridden && !bucket[strspn(bucket, HOST_LETTERS)];
    else if (!in_host && strcasecmp(style, "path") != 0)
        return fail(CKPT_EINVAL, "the addressing style '%s' is not auto, path or virtual", style);
    if (in_host)
        out->host = arena_format(arena, "%s.%s", bucket, out->host);
    else
        out->path = arena_format(arena, "%s/%s", out->path, bucket);
    return out->host && out->path ? CKPT_OK : CKPT_ENOMEM;
}
