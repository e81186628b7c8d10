/* Finding a checkpoint's PEFT adapter, be it saved or imported, and an imported one's base. */
#ifndef ENGINE_EXPORT_ADAPTER_H
#define ENGINE_EXPORT_ADAPTER_H

#include "engine/export/request.h"

/* The config of the adapter at the top of the exported folder, for json_decref, or NULL. */
int adapter_read_top_config(json_t **config, const struct export_request *request);

/* The weights of the adapter at the top of an imported folder, or NULL. */
const struct weight_set *adapter_find_imported(const struct export_request *request);

/* Opens the base of that adapter, and describes it in the request's notes as a save would describe
 * a frozen transformers model, which becomes the view. `tensors` gets the adapter's stored names,
 * by those in its file. */
int adapter_describe_imported(json_t *tensors, struct export_request *request,
                              const json_t *config);

#endif
