// Writes one microbatch of a transformer as a trainer runs it under a layout:
// the kernels that it launches, where their results lie, and what it
// recomputes.
#ifndef SHARDPLAN_CORE_JOB_TRANSFORMER_WRITER_H_
#define SHARDPLAN_CORE_JOB_TRANSFORMER_WRITER_H_

#include <string>
#include <vector>

#include "core/job/graph_writer.h"
#include "core/job/job.h"
#include "core/job/layout_mesh.h"

namespace shardplan {

inline constexpr absl::string_view kLossName = "loss";

// Activations are [batch, position, ...], and the batch is that of all the data
// devices.
class TransformerWriter {
 public:
  // Borrows all three. The experts route `groups` equal runs of tokens apart.
  TransformerWriter(const Job& job, const Layout& layout,
                    const LayoutMesh& mesh, int64_t groups);

  Graph Write() &&;

 private:
  using Name = GraphWriter::Name;
  // Which of a weight's dims the tensor devices divide.
  enum class Cut : uint8_t { kNone, kRows, kColumns };
  struct Heads {
    Name query, key, value;
  };

  // transformer_writer.cc
  void EnterLayer(int index, absl::string_view part);
  Name Weight(absl::string_view name, Shape shape, DimCuts cuts);
  Name Linear(absl::string_view name, const Name& x, int64_t from, int64_t to,
              Cut cut, bool bias = false);
  Name Norm(absl::string_view name, const Name& x, int64_t width, int rank = 3);
  Name Cast(const Name& x, DType dtype);
  Name Dropout(const Name& x, double share);
  Name Pointwise(absl::string_view name, std::vector<Name> inputs);
  Name Move(const Name& x, DimCuts cuts);
  Name ForColumns(const Name& x);
  Name ForColumns(const Name& x, Name& gathered);
  Name AddResult(const Name& x, Name result, bool ends_layer);
  Name Embed();
  Name TokenLosses(const Name& x);

  // attention_writer.cc
  Name Attention(const Name& x, const Transformer::Layer& layer);
  Heads Project(const Name& x);
  Heads ProjectLatent(const Name& x, const Transformer::Latent& latent);
  Name Rotate(const Name& x);
  Name Repeat(const Name& x, int64_t from, int64_t to, int64_t width);
  Name AttendEagerly(const Heads& heads);

  // mlp_writer.cc
  Name Mlp(absl::string_view prefix, const Name& x, int64_t width);
  Name Activate(std::vector<Name> inputs);
  Name Experts(const Name& x);

  // Between the layers' parts.
  DimCuts Residual() const { return {mesh_.data, sequence_, {}}; }
  DimCuts ByHead() const {
    return {mesh_.data, mesh_.context, mesh_.tensor, {}};
  }
  Cuts IfShared(Cuts sharers) const {
    return layout_.zero > 0 ? sharers : Cuts();
  }

  const Job& job_;
  const Transformer& model_;
  const Layout& layout_;
  const LayoutMesh& mesh_;
  const int64_t groups_;
  const int64_t batch_;
  const Cuts sequence_;
  const bool megatron_;
  // Whether all of a layer is recomputed but every other matmul and attention.
  const bool per_op_;
  GraphWriter graph_;
  int matmuls_ = 0;  // In this layer so far.
  // Inputs that the layers share.
  Name table_, cosines_, sines_, slot_tokens_, slot_routes_, route_slots_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_TRANSFORMER_WRITER_H_
