// A request to plan a graph, from the wire to the core.
#ifndef SHARDPLAN_SERVER_CODEC_GRAPH_H_
#define SHARDPLAN_SERVER_CODEC_GRAPH_H_

#include <optional>
#include <string>

#include "absl/container/node_hash_set.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "core/search/planner.h"
#include "shardplan/v1/graph.pb.h"

namespace shardplan::server {

// The members borrow from one another, so it stays where it is made.
struct GraphRequest {
  explicit GraphRequest(const RuleRegistry& builtin) : rules(builtin) {}
  GraphRequest(const GraphRequest&) = delete;

  v1::PlanGraphRequest message;  // Without its graph.
  absl::node_hash_set<std::string> attr_texts;
  RuleBook rules;
  std::optional<ProcessMesh> mesh;
  std::optional<Pricing> pricing;
  GraphQuery query;
};

// Fills a new `request` from a serialized PlanGraphRequest. The graph is read
// piece by piece, and never exists as one message.
absl::Status Decode(absl::string_view bytes, const Stop& stop,
                    GraphRequest& request);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_GRAPH_H_
