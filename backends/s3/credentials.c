/* Searching for credentials in botocore's order, and keeping them fresh.
 *
 * A source that is set up but fails is an error: going on to the next would act as someone else. */
#include "backends/s3/credentials.h"

#include "backends/s3/providers.h"
#include "base/system.h"

#include <string.h>
#include <unistd.h>

enum {
    RENEW_EARLY_MS = 15 * 60 * 1000,
    SHORTEST_USE_MS = 1000,
    LONGEST_ROLE_CHAIN = 8,
    POLL_MS = 5
};

static const char *profile_value(const struct aws_search *search, const char *profile,
                                 const char *name)
{
    return aws_lookup(&search->settings, "profile", profile, name);
}

static int from_environment(struct aws_keys *out, const struct aws_settings *settings)
{
    const char *id = aws_env(settings, "AWS_ACCESS_KEY_ID");
    if (!id)
        return fail(CKPT_ENOTFOUND, "AWS_ACCESS_KEY_ID is not set");
    const char *token = aws_env(settings, "AWS_SESSION_TOKEN");
    int rc = aws_keys_set(out, id, aws_env(settings, "AWS_SECRET_ACCESS_KEY"),
                          token ? token : aws_env(settings, "AWS_SECURITY_TOKEN"), NULL);
    return rc == CKPT_OK ? rc : fail_within(rc, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
}

static int from_stored_keys(struct aws_keys *out, const struct aws_search *search,
                            const char *profile)
{
    const char *id = profile_value(search, profile, "aws_access_key_id");
    if (!id)
        return fail(CKPT_ENOTFOUND, "the AWS profile '%s' has no credentials", profile);
    int rc = aws_keys_set(out, id, profile_value(search, profile, "aws_secret_access_key"),
                          profile_value(search, profile, "aws_session_token"), NULL);
    return rc == CKPT_OK ? rc : fail_within(rc, "the AWS profile '%s'", profile);
}

static int refuse_sign_in(const char *profile, const char *method)
{
    return fail(CKPT_EUNSUPPORTED,
                "the AWS profile '%s' needs %s, which Chunkpoint cannot do: use another profile "
                "with credential_process = aws configure export-credentials --profile %s",
                profile, method, profile);
}

static int from_named_source(struct aws_keys *out, struct aws_search *search, const char *source)
{
    if (strcasecmp(source, "Environment") == 0)
        return from_environment(out, &search->settings);
    if (strcasecmp(source, "EcsContainer") == 0)
        return aws_keys_from_container(out, search);
    if (strcasecmp(source, "Ec2InstanceMetadata") == 0)
        return aws_keys_from_instance(out, search);
    return fail(CKPT_EINVAL,
                "credential_source is '%s', not Environment, EcsContainer or Ec2InstanceMetadata",
                source);
}

static int from_profile(struct aws_keys *out, struct aws_search *search, const char *profile,
                        unsigned depth);

/* Leaves in `out` the keys that may ask for the profile's role. */
static int find_role_source(struct aws_keys *out, struct aws_search *search, const char *profile,
                            unsigned depth)
{
    const char *parent = profile_value(search, profile, "source_profile");
    const char *source = profile_value(search, profile, "credential_source");
    if (profile_value(search, profile, "mfa_serial"))
        return refuse_sign_in(profile, "an MFA code");
    if (!parent && !source)
        return fail(CKPT_EINVAL,
                    "the AWS profile '%s' has a role_arn but no source_profile, credential_source "
                    "or web_identity_token_file",
                    profile);
    if (depth == LONGEST_ROLE_CHAIN)
        return fail(CKPT_EINVAL, "the source_profile of the AWS profile '%s' leads in a circle",
                    profile);
    int rc =
        parent ? from_stored_keys(out, search, parent) : from_named_source(out, search, source);
    if (parent && rc == CKPT_ENOTFOUND)
        rc = from_profile(out, search, parent, depth + 1);
    return rc == CKPT_ENOTFOUND
               ? fail_within(CKPT_EACCESS, "the source of the profile '%s'", profile)
               : rc;
}

static int from_profile(struct aws_keys *out, struct aws_search *search, const char *profile,
                        unsigned depth)
{
    struct aws_role role = {
        .arn = profile_value(search, profile, "role_arn"),
        .session_name = profile_value(search, profile, "role_session_name"),
        .external_id = profile_value(search, profile, "external_id"),
        .duration_seconds = profile_value(search, profile, "duration_seconds"),
        .token_file = profile_value(search, profile, "web_identity_token_file"),
    };
    if (role.arn && !role.token_file) {
        TRY(find_role_source(out, search, profile, depth));
        struct aws_keys source = *out;
        role.source = &source;
        return aws_keys_from_role(out, search, &role);
    }
    const struct aws_settings *settings = &search->settings;
    if (depth == 0) {
        role.arn = aws_setting(settings, "AWS_ROLE_ARN", "role_arn");
        role.session_name = aws_setting(settings, "AWS_ROLE_SESSION_NAME", "role_session_name");
        role.token_file =
            aws_setting(settings, "AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
    }
    if (role.token_file && !role.arn)
        return fail(CKPT_EINVAL, "a web identity token file is set, but AWS_ROLE_ARN is not");
    if (role.token_file)
        return aws_keys_from_role(out, search, &role);

    int rc = from_stored_keys(out, search, profile);
    const char *command = profile_value(search, profile, "credential_process");
    if (rc == CKPT_ENOTFOUND && command)
        return aws_keys_from_process(out, search, command);
    if (rc == CKPT_ENOTFOUND && (profile_value(search, profile, "sso_session") ||
                                 profile_value(search, profile, "sso_start_url") ||
                                 profile_value(search, profile, "login_session")))
        return refuse_sign_in(profile, "single sign-on");
    return rc;
}

static int from_anywhere(struct aws_keys *out, struct aws_search *search)
{
    if (aws_is_true(aws_env(&search->settings, "AWS_NO_SIGN_REQUEST")))
        return CKPT_OK;
    int rc = from_environment(out, &search->settings);
    if (rc == CKPT_ENOTFOUND)
        rc = from_profile(out, search, search->settings.profile, 0);
    if (rc == CKPT_ENOTFOUND)
        rc = aws_keys_from_container(out, search);
    if (rc == CKPT_ENOTFOUND)
        rc = aws_keys_from_instance(out, search);
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

/* The files are read again, since other tools renew the tokens in them. */
static int find_keys(struct aws_keys *out, const struct aws_credentials *credentials,
                     const ckpt_call *call)
{
    struct aws_search search = {.pool = credentials->pool, .call = call};
    *out = (struct aws_keys){0};
    int rc = aws_settings_load(&search.settings, credentials->settings);
    if (rc == CKPT_OK)
        rc = from_anywhere(out, &search);
    aws_settings_free(&search.settings);
    return rc;
}

void aws_credentials_init(struct aws_credentials *credentials, const struct aws_settings *settings,
                          struct http_pool *pool)
{
    *credentials = (struct aws_credentials){.settings = settings, .pool = pool};
    pthread_mutex_init(&credentials->lock, NULL);
}

void aws_credentials_free(struct aws_credentials *credentials)
{
    pthread_mutex_destroy(&credentials->lock);
    explicit_bzero(&credentials->keys, sizeof credentials->keys);
}

static int64_t time_to_renew(const struct aws_keys *keys)
{
    if (!keys->expires_ms)
        return INT64_MAX;
    int64_t now = clock_wall_ms(), left = keys->expires_ms - now;
    int64_t use = left > 2 * RENEW_EARLY_MS ? left - RENEW_EARLY_MS : left / 2;
    return now + (use > SHORTEST_USE_MS ? use : SHORTEST_USE_MS);
}

static bool still_good(const struct aws_credentials *credentials)
{
    return credentials->renew_ms != 0 && credentials->keys.expires_ms > clock_wall_ms();
}

/* Called and left with the lock held. Keys that have not yet expired outlast a failed renewal. */
static int renew(struct aws_keys *keys, struct aws_credentials *credentials, const ckpt_call *call)
{
    credentials->renewing = true;
    pthread_mutex_unlock(&credentials->lock);
    int rc = find_keys(keys, credentials, call);
    pthread_mutex_lock(&credentials->lock);
    credentials->renewing = false;
    if (rc == CKPT_OK && *credentials->keys.id && !*keys->id)
        rc = fail(CKPT_ETEMPORARY, "the source of the AWS credentials no longer gives any");
    if (rc == CKPT_OK)
        credentials->keys = *keys;
    else if (!still_good(credentials))
        return rc;
    credentials->renew_ms = time_to_renew(&credentials->keys);
    return CKPT_OK;
}

int aws_credentials_get(struct aws_keys *out, struct aws_credentials *credentials,
                        const ckpt_call *call)
{
    pthread_mutex_lock(&credentials->lock);
    while (credentials->renewing && !still_good(credentials)) {
        pthread_mutex_unlock(&credentials->lock);
        TRY(ckpt_call_check(call));
        usleep(POLL_MS * 1000);
        pthread_mutex_lock(&credentials->lock);
    }
    bool due = !credentials->renewing && clock_wall_ms() >= credentials->renew_ms;
    int rc = due ? renew(out, credentials, call) : CKPT_OK;
    *out = credentials->keys;
    pthread_mutex_unlock(&credentials->lock);
    return rc;
}

void aws_credentials_reject(struct aws_credentials *credentials, const struct aws_keys *keys)
{
    pthread_mutex_lock(&credentials->lock);
    if (aws_keys_equal(&credentials->keys, keys))
        credentials->renew_ms = 0;
    pthread_mutex_unlock(&credentials->lock);
}

bool aws_keys_equal(const struct aws_keys *a, const struct aws_keys *b)
{
    return strcmp(a->id, b->id) == 0 && strcmp(a->secret, b->secret) == 0 &&
           strcmp(a->token, b->token) == 0;
}
