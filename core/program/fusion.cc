#include "core/program/fusion.h"

#include <numeric>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"

namespace shardplan {
namespace {

// Whether `operand` has an element for each point of the kernel.
bool HasEveryFactor(const Signature& signature, const Operand& operand) {
  size_t factors = 0;
  for (const Dim dim : operand.dims) factors += signature.FactorsOf(dim).size();
  return operand.present && factors == signature.factors.size();
}

// Inputs may be broadcast, and their gradients summed on the side.
bool IsPointwise(const Signature& signature) {
  return !signature.is_view && signature.arithmetic == Arithmetic::kNone &&
         absl::c_all_of(signature.factors,
                        [](const Factor& factor) {
                          return factor.role == Factor::Role::kPass;
                        }) &&
         absl::c_any_of(signature.outputs, [&](const Operand& output) {
           return output.passes > 0 && HasEveryFactor(signature, output);
         });
}

class Fusion {
 public:
  explicit Fusion(Program& program)
      : program_(program),
        buffer_(program.tensors.size()),
        reads_(program.tensors.size()),
        is_output_(program.tensors.size()),
        kernel_(program.nodes.size()) {
    std::iota(buffer_.begin(), buffer_.end(), 0);
    std::iota(kernel_.begin(), kernel_.end(), 0);
    for (int node = 0; node < node_count(); ++node) NoteReads(node);
    for (const Output& output : program.outputs) {
      is_output_[buffer_[output.tensor]] = true;
    }
  }

  void Run() && {
    for (int node = node_count() - 1; node >= 0; --node) JoinFirstReader(node);
    for (int node = 0; node < node_count(); ++node) Rewrite(node);
  }

 private:
  struct Read {
    int node;
    int slot;
  };

  int node_count() const { return static_cast<int>(program_.nodes.size()); }
  const Signature& SignatureOf(int node) const {
    return program_.OpOf(node).signature;
  }
  bool IsRead(int node, int slot) const {
    return program_.nodes[node].inputs[slot] != kNone &&
           !SignatureOf(node).inputs[slot].shape_only;
  }
  bool Accumulates(int node) const {
    return program_.nodes[node].role == Role::kAccumulate;
  }

  void NoteReads(int index) {
    const Node& node = program_.nodes[index];
    for (int slot = 0; slot < std::ssize(node.inputs); ++slot) {
      if (!IsRead(index, slot)) continue;
      const int buffer = buffer_[node.inputs[slot]];
      if (!SignatureOf(index).is_view) {
        reads_[buffer].push_back({index, slot});
      } else if (node.outputs[0] != kNone) {
        buffer_[node.outputs[0]] = buffer;
      }
    }
  }

  bool RunTogether(int a, int b) const {
    const Node& first = program_.nodes[a];
    const Node& second = program_.nodes[b];
    return first.segment == second.segment && first.chunk == second.chunk &&
           (a < program_.forward_nodes) == (b < program_.forward_nodes);
  }

  // Whether `read` takes each element of `buffer` at the point that makes it.
  bool IsAligned(int buffer, Read read) const {
    const Tensor& made = program_.tensors[buffer];
    const Signature& maker = SignatureOf(made.producer);
    const Signature& reader = SignatureOf(read.node);
    const int seen = program_.nodes[read.node].inputs[read.slot];
    return IsPointwise(reader) && !Accumulates(read.node) &&
           RunTogether(made.producer, read.node) &&
           HasEveryFactor(maker, maker.outputs[made.slot]) &&
           HasEveryFactor(reader, reader.inputs[read.slot]) &&
           ElementCount(program_.TypeOf(seen).shape) ==
               ElementCount(program_.TypeOf(buffer).shape);
  }

  // The later nodes have their kernels.
  void JoinFirstReader(int node) {
    if (!IsPointwise(SignatureOf(node))) return;
    int first = node_count();
    bool aligned = false;
    for (const int result : program_.nodes[node].outputs) {
      if (result == kNone) continue;
      for (const Read read : reads_[result]) {
        const int kernel = kernel_[read.node];
        if (kernel > first) continue;
        aligned = (aligned || kernel < first) && IsAligned(result, read);
        first = kernel;
      }
    }
    if (aligned) kernel_[node] = first;
  }

  bool StaysInRegisters(int buffer, int reader) const {
    const int maker = program_.tensors[buffer].producer;
    if (maker == kNone) return false;
    return Accumulates(reader) ? RunTogether(maker, reader)
                               : kernel_[maker] == kernel_[reader];
  }

  bool IsWritten(int buffer) const {
    return is_output_[buffer] || reads_[buffer].empty() ||
           absl::c_any_of(reads_[buffer], [&](Read read) {
             return !StaysInRegisters(buffer, read.node);
           });
  }

  void Rewrite(int index) {
    if (SignatureOf(index).is_view) return;
    Node& node = program_.nodes[index];
    const int inputs = static_cast<int>(node.inputs.size());
    std::vector<int> spared;  // Slots of inputs, and then of outputs.
    for (int slot = 0; slot < inputs; ++slot) {
      if (!IsRead(index, slot)) continue;
      const int input = node.inputs[slot];
      const int loader =
          loaders_.try_emplace({kernel_[index], input}, index).first->second;
      if (loader != index || StaysInRegisters(buffer_[input], index)) {
        spared.push_back(slot);
      }
    }
    for (int slot = 0; slot < std::ssize(node.outputs); ++slot) {
      const int result = node.outputs[slot];
      if (result != kNone && !IsWritten(result))
        spared.push_back(inputs + slot);
    }
    if (spared.empty()) return;
    // Repeated layers go on sharing their ops.
    const auto [copy, is_new] =
        copies_.try_emplace({node.op, spared}, program_.ops.size());
    if (is_new) {
      Signature& signature =
          program_.ops.emplace_back(program_.ops[node.op]).signature;
      for (const int slot : spared) {
        (slot < inputs ? signature.inputs[slot]
                       : signature.outputs[slot - inputs])
            .passes = 0;
      }
    }
    node.op = copy->second;
  }

  Program& program_;
  // By tensor: the one whose memory it views, or itself. Only those have reads.
  std::vector<int> buffer_;
  std::vector<std::vector<Read>> reads_;
  std::vector<bool> is_output_;
  std::vector<int> kernel_;  // By node: the last node of its chain.
  // By kernel and tensor: the first of its nodes to read that.
  absl::flat_hash_map<std::pair<int, int>, int> loaders_;
  absl::flat_hash_map<std::pair<int, std::vector<int>>, int> copies_;
};

}  // namespace

void FusePointwise(Program& program) { Fusion(program).Run(); }

}  // namespace shardplan
