// A named layout's PlanGraph request, from the core to the wire.
#ifndef SHARDPLAN_SERVER_CODEC_LAYOUT_REQUEST_H_
#define SHARDPLAN_SERVER_CODEC_LAYOUT_REQUEST_H_

#include "core/job/layout_request.h"
#include "shardplan/v1/graph.pb.h"

namespace shardplan::server {

// Decoding `message` gives the same query again.
void Encode(const LayoutRequest& request, v1::PlanGraphRequest& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_LAYOUT_REQUEST_H_
