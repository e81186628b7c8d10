/* Versioned buckets, where a removal frees nothing. The versions are the owner's to keep, so they
 * are only counted. Policies often leave out the permissions to ask about them. */
#include "backends/s3/internal.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>

enum versioning {
    VERSIONING_NEVER,
    VERSIONING_SUSPENDED,
    VERSIONING_ENABLED
};

static struct s3_exchange question(const char *subject, const char *answer)
{
    return (struct s3_exchange){
        .verb = "ask about", .query = {{subject, ""}}, .http.method = "GET", .expects = answer};
}

static bool has_text(const struct xml_node *node, const char *child, const char *wanted)
{
    const char *text = xml_text(node, child);
    return text && strcmp(text, wanted) == 0;
}

/* Without an answer, it goes by what other replies have shown. */
static int ask_versioning(enum versioning *out, struct s3_store *store, const ckpt_call *call)
{
    struct s3_exchange exchange = question("versioning", "VersioningConfiguration");
    int rc = s3_send(store, &exchange, call);
    if (rc == CKPT_OK ? has_text(exchange.xml, "Status", "Enabled") : store->shows_versions)
        *out = VERSIONING_ENABLED;
    else
        *out =
            has_text(exchange.xml, "Status", "Suspended") ? VERSIONING_SUSPENDED : VERSIONING_NEVER;
    s3_exchange_free(&exchange);
    return rc;
}

int s3_old_version_bytes(void *self, const char *const *prefixes, size_t count, uint64_t *bytes,
                         const ckpt_call *call)
{
    enum versioning versioning;
    *bytes = 0;
    if (ask_versioning(&versioning, self, call) == CKPT_OK && versioning == VERSIONING_NEVER)
        return CKPT_OK;
    int rc = CKPT_OK;
    for (size_t i = 0; i < count && rc == CKPT_OK; i++)
        rc = s3_add_old_versions(self, prefixes[i], bytes, call);
    if (rc != CKPT_EACCESS && rc != CKPT_EUNSUPPORTED)
        return rc;
    if (versioning == VERSIONING_NEVER)
        return CKPT_OK;
    return rc == CKPT_EACCESS ? fail(rc, "that needs the permission s3:ListBucketVersions") : rc;
}

static bool frees_versions(const struct xml_node *rule, const char *root)
{
    const struct xml_node *filter = xml_child(rule, "Filter");
    filter = xml_child(filter, "And") ? xml_child(filter, "And") : filter;
    const char *prefix = xml_text(xml_child(filter, "Prefix") ? filter : rule, "Prefix");
    return has_text(rule, "Status", "Enabled") && xml_child(rule, "NoncurrentVersionExpiration") &&
           text_starts_with(root, prefix ? prefix : "") && !xml_child(filter, "Tag") &&
           !xml_child(filter, "ObjectSizeLessThan") &&
           /* A pack has one version, which such a rule would keep for ever. */
           !xml_child(xml_child(rule, "NoncurrentVersionExpiration"), "NewerNoncurrentVersions");
}

static bool has_rule(struct s3_store *store, const ckpt_call *call)
{
    struct s3_exchange exchange = question("lifecycle", "LifecycleConfiguration");
    bool found = false;
    if (s3_send(store, &exchange, call) == CKPT_OK)
        for (const struct xml_node *rule = xml_child(exchange.xml, "Rule"); rule;
             rule = xml_next(rule))
            found |= frees_versions(rule, store->root);
    s3_exchange_free(&exchange);
    return found;
}

void s3_advise_on_versions(struct s3_store *store, char *text, size_t size, const ckpt_call *call)
{
    enum versioning versioning;
    ask_versioning(&versioning, store, call);
    if (versioning == VERSIONING_ENABLED && !has_rule(store, call))
        snprintf(text, size,
                 "the bucket %s keeps old versions, so removing a checkpoint frees no space: to "
                 "free it, give the bucket a lifecycle rule for the prefix \"%s\" with "
                 "NoncurrentVersionExpiration and ExpiredObjectDeleteMarker",
                 store->bucket, store->root);
}
