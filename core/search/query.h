// A request to plan a whole model. graph.proto explains each field.
#ifndef SHARDPLAN_CORE_SEARCH_QUERY_H_
#define SHARDPLAN_CORE_SEARCH_QUERY_H_

#include <optional>

#include "core/inference/infer.h"
#include "core/program/graph.h"
#include "core/program/step.h"

namespace shardplan {

struct GraphQuery {
  Graph graph;
  std::optional<Training> training;
  Policy policy = Policy::kCheapest;
  double relative_gap = 0.01;
  bool dtensor_compatible = false;
  bool fused = false;
  bool autograd_compatible = false;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_QUERY_H_
