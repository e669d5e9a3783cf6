// Which mesh dims a search cuts by, and in which orders.
#ifndef SHARDPLAN_CORE_SEARCH_CUT_ORDERS_H_
#define SHARDPLAN_CORE_SEARCH_CUT_ORDERS_H_

#include <array>

#include "core/placement/mesh.h"
#include "core/program/program.h"

namespace shardplan {

class CutOrders {
 public:
  CutOrders(const Program& program, const ProcessMesh& mesh);

  // A mesh dim of size 1 changes nothing, so only a pin brings it in.
  MeshDimSet mesh_dims() const { return mesh_dims_; }

  // With many mesh dims, all orders would multiply the options beyond reach.
  // Then one cut may come before another only if they ascend, or some pin has
  // them so.
  bool Allows(Cuts cuts) const;

 private:
  void Learn(const DistAttr& pin);

  MeshDimSet mesh_dims_;
  std::array<MeshDimSet, kMaxMeshRank.value> may_follow_;  // By inner mesh dim.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_CUT_ORDERS_H_
