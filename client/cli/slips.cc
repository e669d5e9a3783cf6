#include "client/cli/slips.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "client/cli/quantity.h"
#include "client/cli/status_macros.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan::cli {
namespace {

using google::protobuf::DynamicCastToGenerated;

absl::Status CheckRate(absl::string_view field, double rate, int exponent) {
  if (rate <= 0 || rate >= kLeastBareRate || !std::isfinite(rate)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      field, ": got ", rate, ", but expected at least ", kLeastBareRate,
      "; this field has no prefix such as G or T, so write ", rate, "e",
      exponent));
}

absl::Status CheckUnits(const v1::Cluster& cluster) {
  for (int i = 0; i < cluster.links_size(); ++i) {
    const v1::Cluster::Link& link = cluster.links(i);
    RETURN_IF_ERROR(CheckRate(absl::StrCat("links[", i, "].bytes_per_second"),
                              link.bytes_per_second(), 9));
    if (link.latency_seconds() >= 1) {
      return absl::InvalidArgumentError(absl::StrCat(
          "links[", i, "].latency_seconds: got ", link.latency_seconds(),
          ", but expected less than 1; for microseconds, write ",
          link.latency_seconds(), "e-6"));
    }
  }
  RETURN_IF_ERROR(
      CheckRate("flops_per_second", cluster.flops_per_second(), 12));
  const double bandwidth = cluster.memory_bytes_per_second();
  return CheckRate("memory_bytes_per_second", bandwidth,
                   bandwidth < 50 ? 12 : 9);
}

bool IsPlaced(const v1::TensorDistAttr& placement) {
  return placement.partial_size() > 0 ||
         absl::c_any_of(placement.dims_mapping(),
                        [](int mesh_dim) { return mesh_dim >= 0; }) ||
         absl::c_any_of(placement.multi_dims_mapping(), [](const auto& cuts) {
           return cuts.mesh_dims_size() > 0;
         });
}

absl::Status CheckDirection(const v1::InferSpmdRequest& request) {
  if (request.direction() != v1::InferSpmdRequest::DIRECTION_UNSPECIFIED) {
    return absl::OkStatus();
  }
  for (int i = 0; i < request.outputs_size(); ++i) {
    if (!IsPlaced(request.outputs(i).dist_attr())) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "outputs[", i,
        "]: got a placement, which would be ignored; give only the shape, or "
        "follow it with --reverse, which in a file is \"direction\": "
        "\"REVERSE\""));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSlips(const google::protobuf::Message& request) {
  if (const auto* cluster = DynamicCastToGenerated<v1::Cluster>(&request)) {
    return CheckUnits(*cluster);
  }
  if (const auto* op = DynamicCastToGenerated<v1::InferSpmdRequest>(&request)) {
    RETURN_IF_ERROR(CheckDirection(*op));
  }
  for (const char* name : {"request", "cluster"}) {
    const auto* field = request.GetDescriptor()->FindFieldByName(name);
    if (field == nullptr) continue;
    const absl::Status status =
        CheckSlips(request.GetReflection()->GetMessage(request, field));
    if (!status.ok()) {
      return {status.code(), absl::StrCat(name, ".", status.message())};
    }
  }
  return absl::OkStatus();
}

}  // namespace shardplan::cli
