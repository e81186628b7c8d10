/* Appending a record, then updating the catalog and waking the background thread. */
#include "engine/store/change.h"

#include "engine/store/background.h"
#include "engine/store/catalog_sync.h"

int store_append_or_apply(ckpt_store *store, bool appends, log_compose_fn compose, void *arg,
                          const cancel_flag *cancel)
{
    int rc = appends && store_check_writable(store) == CKPT_OK
                 ? store_append(store, compose, arg, cancel)
                 : CKPT_EACCESS;
    if (rc == CKPT_OK)
        catalog_sync_follow(store, CATALOG_SYNC_ROWS);
    return rc == CKPT_EACCESS || rc == CKPT_ENOSPACE
               ? log_apply_unlogged(&store->log, compose, arg, cancel)
               : rc;
}

void store_after_change(ckpt_store *store)
{
    if (store->disk || store_is_dry(store))
        return;
    catalog_sync_follow(store, CATALOG_SYNC_ROWS);
    background_wake(store);
}

int store_change(ckpt_store *store, log_compose_fn compose, void *arg, const cancel_flag *cancel)
{
    TRY(store_append(store, compose, arg, cancel));
    store_after_change(store);
    return CKPT_OK;
}
