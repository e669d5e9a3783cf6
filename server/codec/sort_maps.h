#ifndef SHARDPLAN_SERVER_CODEC_SORT_MAPS_H_
#define SHARDPLAN_SERVER_CODEC_SORT_MAPS_H_

#include <string>

namespace shardplan::server {

// These put the entries of each map in a serialized request in the order of
// their keys. Protobuf writes them in an order that differs from process to
// process; after this, equal requests are equal bytes. The request keeps its
// meaning, and whatever is malformed stays as it is.
void SortGraphMaps(std::string& plan_graph_request);
void SortJobMaps(std::string& plan_job_request);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_SORT_MAPS_H_
