#include "tests/fuzz/mutator.h"

#include <cmath>
#include <initializer_list>
#include <limits>
#include <memory>
#include <random>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shardplan/v1/graph.pb.h"

namespace shardplan::fuzz {
namespace {

using ::google::protobuf::FieldDescriptor;
using ::google::protobuf::Message;
using ::google::protobuf::Reflection;

// Integers of either width, enums and bools are all int64_t.
using Scalar = std::variant<int64_t, double, std::string>;

// A field of a message, or one element of it.
struct Slot {
  const Reflection& reflection() const { return *owner->GetReflection(); }
  int count() const { return reflection().FieldSize(*owner, field); }
  bool holds_message() const { return field->message_type() != nullptr; }

  Message& message() const {
    if (!field->is_repeated())
      return *reflection().MutableMessage(owner, field);
    return index == count()
               ? *reflection().AddMessage(owner, field)
               : *reflection().MutableRepeatedMessage(owner, field, index);
  }

// The schema's scalar types: the enumerator, the accessors' suffix, the type
// that they take, and the one that Scalar holds.
#define SHARDPLAN_FOR_EACH_TYPE(CASE)  \
  CASE(INT32, Int32, int32_t, int64_t) \
  CASE(INT64, Int64, int64_t, int64_t) \
  CASE(ENUM, EnumValue, int, int64_t)  \
  CASE(BOOL, Bool, bool, int64_t)      \
  CASE(DOUBLE, Double, double, double) \
  CASE(STRING, String, std::string, std::string)
#define SHARDPLAN_GET(TYPE, Name, Field, Held)                     \
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_##TYPE) {      \
    return static_cast<Held>(                                      \
        field->is_repeated()                                       \
            ? reflection().GetRepeated##Name(*owner, field, index) \
            : reflection().Get##Name(*owner, field));              \
  }
#define SHARDPLAN_SET(TYPE, Name, Field, Held)                                \
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_##TYPE) {                 \
    const auto typed = static_cast<Field>(std::get<Held>(value));             \
    if (!field->is_repeated())                                                \
      return reflection().Set##Name(owner, field, typed);                     \
    if (index == count()) return reflection().Add##Name(owner, field, typed); \
    return reflection().SetRepeated##Name(owner, field, index, typed);        \
  }

  Scalar Get() const {
    SHARDPLAN_FOR_EACH_TYPE(SHARDPLAN_GET)
    std::abort();
  }
  void Set(const Scalar& value) const {SHARDPLAN_FOR_EACH_TYPE(SHARDPLAN_SET)}

  Message* owner;
  const FieldDescriptor* field;
  int index = 0;  // Writing one past the last element adds one.
};

// All that a message holds, at any depth.
struct Contents {
  void Add(Message& message) {
    messages.push_back(&message);
    std::vector<const FieldDescriptor*> fields;
    message.GetReflection()->ListFields(message, &fields);
    for (const FieldDescriptor* field : fields) {
      Slot slot = {&message, field};
      for (; slot.index < (field->is_repeated() ? slot.count() : 1);
           ++slot.index) {
        slots.push_back(slot);
        if (slot.holds_message()) Add(slot.message());
      }
    }
  }

  template <typename Type>
  std::vector<Type*> All() const {
    std::vector<Type*> found;
    for (Message* message : messages) {
      if (message->GetDescriptor() == Type::descriptor()) {
        found.push_back(static_cast<Type*>(message));
      }
    }
    return found;
  }

  std::vector<Message*> messages;
  std::vector<Slot> slots;
};

class Mutator {
 public:
  Mutator(Message& request, Message& donor, const Inspiration& inspiration)
      : inspiration_(inspiration), random_(inspiration.random_seed) {
    own_.Add(request);
    known_ = own_;
    known_.Add(donor);
  }

  void Run() {
    if (OneIn(5) && PlaceAnew()) return;
    if (OneIn(5) && InsertNode()) return;
    if (OneIn(5) || own_.slots.empty()) return AddTo(*Pick(own_.messages));
    const Slot slot = Pick(own_.slots);
    const int choice = Below(12);
    if (choice == 0) return Remove(slot);
    if (choice <= 2 && slot.field->is_repeated()) {
      return choice == 1 ? Repeat(slot) : Swap(slot, Below(slot.count()));
    }
    if (slot.holds_message()) return Replace(slot);
    const Scalar value = Draw(slot.field, slot.Get());
    choice <= 6 ? SetWhereverEqual(slot, value) : slot.Set(value);
  }

 private:
  int Below(size_t count) { return static_cast<int>(random_() % count); }
  bool OneIn(int count) { return Below(count) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }
  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[Below(choices.size())];
  }

  // Small ones are axes and mesh dims. Large ones lie by a power of two, as do
  // the limits and the ends of each type.
  int64_t DrawInteger(int64_t old) {
    if (OneIn(2)) return Below(10) - 1;
    const int power = OneIn(2) ? Below(64) : Pick({5, 12, 20, 31, 32, 62, 63});
    const uint64_t near = OneIn(3) ? old : uint64_t{1} << power;
    const uint64_t drawn = near + Pick({0, 0, 1, -1});
    return static_cast<int64_t>(OneIn(8) ? -drawn : drawn);
  }

  double DrawNumber() {
    using Limits = std::numeric_limits<double>;
    if (OneIn(2)) return static_cast<double>(DrawInteger(0));
    if (!OneIn(3)) return std::pow(10, Below(30) - 15);
    return Pick({1e-100, 1e100, -0.0, 0.5, Limits::max(), Limits::denorm_min(),
                 Limits::infinity(), Limits::quiet_NaN()});
  }

  std::string DrawText(std::string old) {
    if (OneIn(2)) return Pick(inspiration_.words);
    if (OneIn(8)) return "";
    inspiration_.mutate_bytes(old);
    return old;
  }

  Scalar Draw(const FieldDescriptor* field, const Scalar& old) {
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
      return int64_t{std::get<int64_t>(old) == 0};
    }
    if (field->enum_type() != nullptr && !OneIn(16)) {
      return int64_t{Below(field->enum_type()->value_count())};
    }
    // Sizes must often agree with others, and names always.
    std::vector<Slot> alike = known_.slots;
    std::erase_if(alike, [field](const Slot& slot) {
      return slot.field->cpp_type() != field->cpp_type();
    });
    if (!alike.empty() && OneIn(3)) return Pick(alike).Get();
    if (const auto* text = std::get_if<std::string>(&old))
      return DrawText(*text);
    if (const auto* integer = std::get_if<int64_t>(&old))
      return DrawInteger(*integer);
    return DrawNumber();
  }

  void SetWhereverEqual(const Slot& chosen, const Scalar& value) {
    const Scalar old = chosen.Get();
    for (const Slot& slot : own_.slots) {
      if (slot.field == chosen.field && slot.Get() == old) slot.Set(value);
    }
  }

  void AddTo(Message& message) {
    const auto& type = *message.GetDescriptor();
    if (type.field_count() == 0) return;
    Slot slot = {&message, type.field(Below(type.field_count()))};
    if (slot.field->is_repeated()) slot.index = slot.count();
    // Setting one member of a oneof deletes the other, which may be known.
    if (slot.field->real_containing_oneof() != nullptr) known_ = {};
    if (slot.holds_message()) return Replace(slot);
    switch (slot.field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_STRING:
        return slot.Set(Draw(slot.field, std::string()));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return slot.Set(Draw(slot.field, 0.0));
      default:
        return slot.Set(Draw(slot.field, int64_t{0}));
    }
  }

  // With a known message of its type, or else adds to it.
  void Replace(const Slot& slot) {
    std::vector<Message*> alike = known_.messages;
    std::erase_if(alike, [&slot](const Message* message) {
      return message->GetDescriptor() != slot.field->message_type();
    });
    if (alike.empty() || OneIn(4)) return AddTo(slot.message());
    // The source may hold the slot, or lie within it.
    const Message& source = *Pick(alike);
    const std::unique_ptr<Message> copy(source.New());
    copy->CopyFrom(source);
    slot.message().CopyFrom(*copy);
  }

  static void Swap(const Slot& slot, int other) {
    slot.reflection().SwapElements(slot.owner, slot.field, slot.index, other);
  }

  static void Remove(Slot slot) {
    if (!slot.field->is_repeated()) {
      return slot.reflection().ClearField(slot.owner, slot.field);
    }
    for (; slot.index + 1 < slot.count(); ++slot.index)
      Swap(slot, slot.index + 1);
    slot.reflection().RemoveLast(slot.owner, slot.field);
  }

  // Once, or up to the limit on a mesh's or a tensor's rank.
  void Repeat(const Slot& slot) {
    const int count = OneIn(4) ? Pick({12, 13, 32, 33}) : slot.count() + 1;
    for (Slot end = slot; (end.index = slot.count()) < count;) {
      slot.holds_message() ? end.message().CopyFrom(slot.message())
                           : end.Set(slot.Get());
    }
  }

  // Changes to single fields would seldom get from one valid placement to
  // another.
  bool PlaceAnew() {
    const auto meshes = own_.All<v1::ProcessMesh>();
    const auto tensors = own_.All<v1::TensorSpec>();
    if (meshes.empty() || tensors.empty()) return false;
    v1::TensorSpec& tensor = *Pick(tensors);
    const auto placements = own_.All<v1::TensorDistAttr>();
    v1::TensorDistAttr& placement = placements.empty() || OneIn(2)
                                        ? *tensor.mutable_dist_attr()
                                        : *Pick(placements);
    placement.Clear();
    const int rank = tensor.shape_size();
    for (int dim = 0; dim < rank; ++dim) placement.add_multi_dims_mapping();
    std::vector<int> mesh_dims;
    for (int dim = 0; dim < Pick(meshes)->shape_size(); ++dim) {
      mesh_dims.insert(mesh_dims.begin() + Below(dim + 1), dim);
    }
    using Partial = v1::TensorDistAttr::Partial;
    const int kind = OneIn(2) ? Partial::SUM : Below(Partial::Reduce_ARRAYSIZE);
    for (const int mesh_dim : mesh_dims) {
      if (rank > 0 && OneIn(2)) {
        placement.mutable_multi_dims_mapping(Below(rank))
            ->add_mesh_dims(mesh_dim);
      } else if (OneIn(2)) {
        Partial& partial = *placement.add_partial();
        partial.set_mesh_dim(mesh_dim);
        partial.set_reduce(static_cast<Partial::Reduce>(kind));
      }
    }
    return true;
  }

  // Nor from one valid graph to a larger. This puts an op before an operand of
  // some node. Its other operands are earlier tensors.
  bool InsertNode() {
    const auto graphs = own_.All<v1::Graph>();
    if (graphs.empty() || graphs[0]->nodes().empty()) return false;
    auto& nodes = *graphs[0]->mutable_nodes();
    const int position = Below(nodes.size());
    if (nodes[position].inputs().empty()) return false;
    std::string& operand =
        *nodes[position].mutable_inputs(Below(nodes[position].inputs_size()));
    Texts earlier = {operand};
    for (const auto& input : graphs[0]->inputs())
      earlier.push_back(input.name());
    for (int i = 0; i < position; ++i) {
      earlier.insert(earlier.end(), nodes[i].outputs().begin(),
                     nodes[i].outputs().end());
    }
    v1::Graph::Node& node = *nodes.Add();
    node = *Pick(known_.All<v1::Graph::Node>());
    if (OneIn(2)) {
      // These take many shapes, and so make for tensors with several readers.
      node.Clear();
      node.set_op(Pick({"add", "multiply", "matmul"}));
      node.add_inputs();
      node.add_inputs();
      node.add_outputs();
    }
    if (node.inputs().empty() || node.outputs().empty()) return true;
    for (std::string& name : *node.mutable_inputs()) name = Pick(earlier);
    node.set_inputs(0, operand);
    for (std::string& name : *node.mutable_outputs()) {
      name = absl::StrCat("t", Below(1000));
    }
    operand = node.outputs(0);
    for (int i = nodes.size() - 1; i > position; --i)
      nodes.SwapElements(i, i - 1);
    return true;
  }

  const Inspiration& inspiration_;
  std::mt19937 random_;
  Contents own_;
  Contents known_;  // With the donor's.
};

}  // namespace

void MutateMessage(Message& request, Message& donor,
                   const Inspiration& inspiration) {
  Mutator(request, donor, inspiration).Run();
}

}  // namespace shardplan::fuzz
