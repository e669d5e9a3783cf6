// Divides the forward pass into segments: each layer, and each run of nodes
// between layers. They are the units of recomputation, overlap and pipelines.
#ifndef SHARDPLAN_CORE_PROGRAM_SEGMENTS_H_
#define SHARDPLAN_CORE_PROGRAM_SEGMENTS_H_

#include <optional>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/program/program.h"

namespace shardplan {

inline constexpr absl::string_view kDigits = "0123456789";
inline constexpr size_t kMostDigits = 9;  // In a layer's number.

// "model.layers.3" of "model.layers.3.mlp.w1". A dotted part that is a number
// counts, and failing that the first number that ends a word. Empty if
// there is neither.
absl::string_view LayerOf(absl::string_view path);

// By forward node: the inputs that it is the first to read.
std::vector<Ids> FirstReads(const Program& program);

// By forward node. Unset: as for the node before. A graph without scopes has
// only its parameters' names to go by. Data that is first read after the last
// of them, as labels are, ends the last layer.
std::vector<std::optional<absl::string_view>> FindScopes(
    const Graph& graph, const Program& program);

// Sets each forward node's segment and chunk. `program` was made of `graph`.
void MarkSegments(const Graph& graph, Program& program);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_SEGMENTS_H_
