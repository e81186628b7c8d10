/* Turning an export of a LoRA adapter into one of its base, with the adapter added in. */
#ifndef ENGINE_EXPORT_MERGE_H
#define ENGINE_EXPORT_MERGE_H

#include "engine/export/request.h"

/* Makes the merged model the request's view, and lists the updates of its tensors. It fails for
 * any adapter whose every tensor and setting it does not understand. */
int merge_adapters(struct export_request *request);

#endif
