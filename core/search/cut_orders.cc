#include "core/search/cut_orders.h"

namespace shardplan {
namespace {

constexpr int kMostDimsInAnyOrder = 3;

}  // namespace

CutOrders::CutOrders(const Program& program, const ProcessMesh& mesh) {
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    if (mesh.size(mesh_dim) > 1) mesh_dims_.insert(mesh_dim);
    may_follow_[mesh_dim] = MeshDimSet::Below(mesh_dim);
  }
  for (const Pin& pin : program.pins) Learn(pin.dist_attr);
  for (const Output& result : program.outputs) {
    if (result.pin) Learn(*result.pin);
  }
  if (mesh_dims_.size() <= kMostDimsInAnyOrder) may_follow_.fill(mesh_dims_);
}

void CutOrders::Learn(const DistAttr& pin) {
  mesh_dims_ |= MeshDimsOf(pin);
  for (const Cuts cuts : pin.cuts) {
    MeshDimSet outer;
    for (const int mesh_dim : cuts) {
      may_follow_[mesh_dim] |= outer;
      outer.insert(mesh_dim);
    }
  }
}

bool CutOrders::Allows(Cuts cuts) const {
  MeshDimSet outer;
  for (const int mesh_dim : cuts) {
    if (!(outer - may_follow_[mesh_dim]).empty()) return false;
    outer.insert(mesh_dim);
  }
  return true;
}

}  // namespace shardplan
