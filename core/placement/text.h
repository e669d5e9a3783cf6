// Placements in messages, written as on the command line.
#ifndef SHARDPLAN_CORE_PLACEMENT_TEXT_H_
#define SHARDPLAN_CORE_PLACEMENT_TEXT_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/placement/tensor_spec.h"

namespace shardplan {

// Calls mesh dims by name, or by index if there are no names or one of them is
// not a short identifier.
class PlacementText {
 public:
  PlacementText() = default;
  // `dim_names` is empty or has a name per mesh dim.
  explicit PlacementText(std::vector<std::string> dim_names);

  std::string Format(MeshDimSet mesh_dims) const;  // "dp,tp"
  std::string Format(Cuts cuts) const;             // "dp+tp", or "-"
  // "[dp+tp,-] sum(cp)". A scalar's is "[]".
  std::string Format(const DistAttr& dist_attr) const;

 private:
  template <typename MeshDims>
  std::string Join(MeshDims mesh_dims, absl::string_view separator) const;

  std::vector<std::string> dim_names_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_TEXT_H_
