// Each rule about a plan's operations, on an edited plan: a fault, beside a near miss that passes.
#include <algorithm>

#include "ppc/schemas/plan.h"
#include "support/support.h"

namespace ppc::test {
namespace {

// Edits a compiled plan. Operations are named as in a schedule CSV; other collectives go by their
// purpose, and a wait is "wait" and the name of what it ends.
class Edit {
 public:
  explicit Edit(const std::string& rest = "", int layers = 2, int microbatches = 2)
      : file_(PlanOf(Chain(std::vector<LayerCost>(layers), Setup(2, microbatches) + rest))) {}

  Plan& plan() { return *file_.plan; }
  RankProgram& list(int rank) { return plan().program(Role::kTrain)[rank]; }
  Op& op(int rank, const std::string& name) { return list(rank).ops[Find(rank, name)]; }

  Planned& collective(const std::string& name) { return plan().collectives[op(0, name).index]; }

  Edit& Remove(int rank, const std::string& name) {
    list(rank).ops.erase(list(rank).ops.begin() + Find(rank, name));
    return *this;
  }

  Edit& RemoveWithWait(int rank, const std::string& name) {
    return Remove(rank, name).Remove(rank, "wait " + name);
  }

  Edit& MoveWithWaitBefore(int rank, const std::string& name, const std::string& before) {
    return MoveBefore(rank, name, before).MoveBefore(rank, "wait " + name, before);
  }

  Edit& CopyBefore(int rank, const std::string& name, const std::string& before) {
    return Insert(rank, op(rank, name), before);
  }

  Edit& MoveBefore(int rank, const std::string& name, const std::string& before) {
    const Op moved = op(rank, name);
    return Remove(rank, name).Insert(rank, moved, before);
  }

  // So that moving operations raises no fault of slots.
  Edit& GiveEachReceiveItsOwnSlot() {
    for (RankProgram& each : plan().program(Role::kTrain)) {
      for (Op& one : each.ops) {
        if (one.kind != Op::kRecv) continue;
        each.slot_bytes.push_back(each.slot_bytes[one.slot]);
        one.slot = each.slot_bytes.size() - 1;
      }
    }
    return *this;
  }

  std::string Verdict(Semantics semantics = Semantics::kStrict) const {
    return Codes(Verify(file_, {.semantics = semantics, .cross_check = true}).diagnostics);
  }

 private:
  std::string Name(Op op) {
    if (op.kind == Op::kWait) return "wait " + CellText(SendEndedBy(op));
    const std::string prefix = op.kind == Op::kCollectiveWait ? "wait " : "";
    if (!prefix.empty()) op.kind = Op::kCollective;
    if (const std::optional<Action> action = ActionOf(op, plan()))
      return prefix + CellText(*action);
    const Planned& call = *plan().CollectiveOf(op);
    return fmt::format("{}{}{}", prefix, Planned::Purpose_Name(call.purpose()),
                       call.index() > 0 ? std::to_string(call.index()) : "");
  }

  int Find(int rank, const std::string& name) {
    const std::vector<Op>& ops = list(rank).ops;
    const auto found = std::ranges::find(ops, name, [&](const Op& op) { return Name(op); });
    REQUIRE_MESSAGE(found != ops.end(), name);
    return static_cast<int>(found - ops.begin());
  }

  Edit& Insert(int rank, Op op, const std::string& before) {
    list(rank).ops.insert(list(rank).ops.begin() + Find(rank, before), op);
    return *this;
  }

  PlanFile file_;
};

Edit Loose(const std::string& rest = "", int layers = 2) {
  return Edit(rest, layers).GiveEachReceiveItsOwnSlot();
}

TEST_SUITE("plans") {
  TEST_CASE("only a plan proved under STRICT becomes a VerifiedPlan, and it cannot change") {
    const PlanFile file = PlanOf(Chain({{}, {}}, Setup(2, 2)));
    CHECK_FALSE(Verify(file, {.semantics = Semantics::kPosted}).plan);
    const Verdict verdict = Verify(file);
    REQUIRE(verdict.plan);
    const std::string digest = verdict.plan->Digest();
    file.plan->program(Role::kTrain).clear();
    CHECK(verdict.plan->Digest() == digest);
    CHECK(Verify(PlanOf(Chain({{}, {}}, Setup(2, 3)))).plan->Digest() != digest);
    for (const Encoding encoding : {Encoding::kBinary, Encoding::kText, Encoding::kJson}) {
      CHECK(Verify(ParsePlan(Encode(verdict.plan->plan(), encoding))).plan->Digest() == digest);
    }
  }

  TEST_CASE("every layer is in one stage") {
    Edit edit("", 4);
    edit.plan().stages[0].set_layer_count(1);
    CHECK(edit.Verdict() == "bad-partition");
    edit.plan().stages[1].set_first_layer(1);
    CHECK(edit.Verdict() == "bad-partition");
    edit.plan().stages[1].set_layer_count(3);
    CHECK(edit.Verdict() == "ok");
    edit.plan().stages[1].set_rank(0);
    CHECK(edit.Verdict() == "bad-partition");
  }

  TEST_CASE("every index refers to something, and every rank has a list") {
    Edit edit;
    edit.op(1, "1RECV_F0").slot = 99;
    CHECK(edit.Verdict() == "bad-input");
    edit = Edit();
    edit.op(0, "0F0").peer = 1;
    CHECK(edit.Verdict() == "bad-input");
    edit = Edit();
    edit.plan().program(Role::kNorm).pop_back();
    CHECK(edit.Verdict() == "world-size-mismatch");
  }

  TEST_CASE("each end of a message carries what its layer declares") {
    const auto retyped = [](int rank, const std::string& name,
                            const std::function<void(v1::TupleType&)>& change) {
      Edit edit;
      v1::TupleType type = edit.plan().types[0];
      change(type);
      edit.op(rank, name).type = edit.plan().types.size();
      edit.plan().types.push_back(type);
      return edit.Verdict();
    };
    for (const auto& [rank, name] :
         {std::pair{0, "0SEND_F1"}, {1, "1RECV_F1"}, {1, "1SEND_B0"}, {0, "0RECV_B1"}}) {
      CHECK(retyped(rank, name, [](auto& type) {
              type.mutable_members(0)->set_shape(0, "2 * b - b");
            }) == "ok");
      CHECK(retyped(rank, name, [](auto& type) { type.mutable_members(0)->set_shape(0, "2"); }) ==
            "shape-mismatch");
      CHECK(retyped(rank, name, [](auto& type) { type.mutable_members(0)->set_dtype(v1::F16); }) ==
            "dtype-mismatch");
      CHECK(retyped(rank, name, [](auto& type) {
              type.mutable_members(0)->set_requires_grad(false);
            }) == "gradient-mismatch");
      CHECK(retyped(rank, name, [](auto& type) { type.clear_members(); }) == "arity-mismatch");
    }
  }

  TEST_CASE("every send meets its own receive") {
    CHECK(Edit().Remove(1, "1RECV_F1").Verdict() == "unmatched-send");
    CHECK(Edit().Remove(0, "0SEND_F0").Remove(0, "wait 0SEND_F0").Verdict() == "unmatched-recv");
    CHECK(Edit().Remove(0, "0SEND_F0").Remove(0, "wait 0SEND_F0").Remove(1, "1RECV_F0").Verdict() ==
          "bad-dataflow");
    CHECK(Loose().MoveBefore(1, "1RECV_F1", "1RECV_F0").Verdict() == "crossed-messages");
    CHECK(Loose()
              .MoveBefore(1, "1RECV_F1", "1RECV_F0")
              .MoveBefore(0, "0F1", "0F0")
              .MoveBefore(0, "0SEND_F1", "0F0")
              .Verdict() == "ok");
    Edit edit;
    edit.op(0, "0SEND_F0").peer = 0;
    CHECK(edit.Verdict() == "unmatched-recv unmatched-send");
  }

  TEST_CASE("a cycle is a deadlock, under the semantics that have it") {
    // Both ranks send before they receive.
    Edit edit = Loose().MoveBefore(1, "1RECV_F1", "1F1");
    CHECK(edit.Verdict() == "deadlock");
    CHECK(edit.Verdict(Semantics::kStreams) == "deadlock");
    CHECK(edit.Verdict(Semantics::kPosted) == "ok");
    CHECK(edit.MoveBefore(0, "0RECV_B0", "0SEND_F1").Verdict() == "ok");
    // A collective against a message.
    CHECK(Loose().MoveBefore(0, "LOSS", "0RECV_B1").Verdict() == "deadlock");
    CHECK(Loose().MoveBefore(0, "LOSS", "0B1").Verdict() == "ok");
  }

  TEST_CASE("each microbatch is computed once, from inputs that are there") {
    CHECK(Edit().Remove(0, "0B1").Verdict() == "bad-dataflow");
    CHECK(Edit().CopyBefore(0, "0F0", "0F1").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "0SEND_F0", "0F0").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(1, "1F0", "1RECV_F0").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(1, "1B0", "1F0").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "0B0", "0RECV_B0").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "0F1", "0F0").Verdict() == "ok");
    const std::string vee = "schedule { kind: ZB_V }";
    CHECK(Loose(vee, 4).MoveBefore(1, "2F0", "1F0").Verdict() == "bad-dataflow");
    CHECK(Loose(vee, 4).MoveBefore(1, "1I0", "2I0").Verdict() == "bad-dataflow");
    CHECK(Loose(vee, 4).MoveBefore(1, "2W0", "2I0").Verdict() == "bad-dataflow");
    CHECK(Loose(vee, 4).MoveBefore(1, "2W0", "2W1").Verdict() == "ok");
    Edit edit = Loose(vee, 4);
    edit.op(1, "2I0").kind = Op::kBackward;
    CHECK(edit.Verdict() == "bad-dataflow");
    CHECK(edit.Remove(1, "2W0").Verdict() == "ok");
  }

  TEST_CASE("each send has one wait, after it") {
    CHECK(Edit().Remove(0, "wait 0SEND_F0").Verdict() == "bad-dataflow");
    CHECK(Edit().CopyBefore(0, "wait 0SEND_F0", "LOSS").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "wait 0SEND_F0", "0SEND_F0").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "wait 0SEND_F0", "0F1").Verdict() == "ok");
  }

  TEST_CASE("reductions come once, after the last gradient") {
    CHECK(Edit().RemoveWithWait(0, "0REDUCE_GRAD").Verdict() == "bad-dataflow");
    CHECK(Edit().CopyBefore(0, "0REDUCE_GRAD", "LOSS").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "0REDUCE_GRAD", "0B1").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "0REDUCE_GRAD", "LOSS").Verdict() == "ok");
    const std::string tie = "ties { layers: ['l0', 'l1'] parameter { dtype: F32 } }";
    CHECK(Edit(tie).MoveBefore(0, "TIE", "0B1").Verdict() == "bad-dataflow");
    CHECK(Edit(tie).MoveBefore(0, "TIE", "0REDUCE_GRAD").Verdict() == "ok");
    CHECK(Edit(tie).RemoveWithWait(0, "TIE").RemoveWithWait(1, "TIE").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "LOSS", "0F0").MoveBefore(1, "LOSS", "1RECV_F0").Verdict() ==
          "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "0F0", "WEIGHTS").Verdict() == "bad-dataflow");
  }

  TEST_CASE("the ranks list their collectives alike") {
    const std::string two = "collectives { kind: BARRIER } collectives { tensor { dtype: F32 } }";
    CHECK(Edit(two).Verdict() == "ok");
    CHECK(Edit(two).RemoveWithWait(0, "TRAINER1").Verdict() == "collective-mismatch");
    CHECK(Edit(two).MoveWithWaitBefore(0, "TRAINER1", "TRAINER").Verdict() ==
          "collective-mismatch");
    CHECK(Edit(two)
              .MoveWithWaitBefore(0, "TRAINER1", "TRAINER")
              .MoveWithWaitBefore(1, "TRAINER1", "TRAINER")
              .Verdict() == "bad-dataflow");
    CHECK(Edit().RemoveWithWait(1, "LOSS").Verdict() == "collective-mismatch");
  }

  TEST_CASE("each collective has one wait, in time") {
    CHECK(Edit().Remove(0, "wait LOSS").Verdict() == "bad-dataflow");
    CHECK(Edit().Remove(0, "wait 0REDUCE_GRAD").Verdict() == "bad-dataflow");
    CHECK(Edit().CopyBefore(0, "wait LOSS", "wait LOSS").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "wait LOSS", "LOSS").Verdict() == "bad-dataflow");
    CHECK(Edit().MoveBefore(0, "wait 0REDUCE_GRAD", "LOSS").Verdict() == "ok");
    CHECK(Edit().MoveBefore(0, "wait WEIGHTS", "0SEND_F0").Verdict() == "bad-dataflow");
    const std::string barrier = "collectives { kind: BARRIER }";
    CHECK(Edit(barrier).MoveBefore(0, "TRAINER", "wait LOSS").Verdict() == "bad-dataflow");
  }

  TEST_CASE("each collective has the kind, group and type of its purpose") {
    const std::string tie = "ties { layers: ['l0', 'l1'] parameter { dtype: F32 } }";
    const auto changed = [&](const std::string& name, const std::function<void(Planned&)>& change) {
      Edit edit(tie);
      change(edit.collective(name));
      return edit.Verdict();
    };
    const uint32_t world = Edit(tie).collective("LOSS").group();
    for (const std::string name : {"PROLOGUE", "WEIGHTS", "0REDUCE_GRAD", "TIE"}) {
      CAPTURE(name);
      CHECK(changed(name, [&](Planned& call) { call.set_group(world); }) == "bad-dataflow");
      CHECK(changed(name, [](Planned& call) { call.set_group(99); }) == "bad-input");
      CHECK(changed(name, [](Planned& call) { call.set_index(2); }) == "bad-input");
      CHECK(changed(name, [](Planned& call) { call.set_kind(v1::Collective::BARRIER); }) ==
            "bad-dataflow");
      CHECK(changed(name, [](Planned& call) { call.mutable_type()->set_dtype(v1::F16); }) ==
            "bad-dataflow");
      CHECK(changed(name, [](Planned& call) { call.set_stream(1); }) == "ok");
    }
  }

  TEST_CASE("a collective on a stream of its own no longer blocks the messages") {
    Edit edit = Loose().MoveBefore(0, "LOSS", "0RECV_B1");
    CHECK(edit.Verdict(Semantics::kStreams) == "ok");
    CHECK(edit.Verdict() == "deadlock");
    edit.collective("LOSS").set_stream(0);
    CHECK(edit.Verdict(Semantics::kStreams) == "deadlock");
  }

  TEST_CASE("a slot is large enough") {
    Edit edit;
    CHECK(edit.list(1).slot_bytes[0] == 2 * 64 * 4);
    edit.list(1).slot_bytes[0] = 2 * 64 * 4 - 1;
    CHECK(edit.Verdict() == "bad-dataflow");
  }

  TEST_CASE("a slot stays in use until the sends that may alias it have ended") {
    const auto reusing = [](const std::string& rest, int layers, const std::string& postponed) {
      Edit edit(rest, layers, 8);
      edit.GiveEachReceiveItsOwnSlot();
      edit.op(1, "1RECV_F7").slot = edit.op(1, "1RECV_F0").slot;
      if (!postponed.empty()) edit.MoveBefore(1, postponed, "1F7");
      return edit.Verdict();
    };
    CHECK(reusing("", 2, "") == "ok");
    CHECK(reusing("", 2, "wait 1SEND_B0") == "bad-dataflow");
    CHECK(reusing("", 2, "wait 1SEND_B1") == "ok");
    // Stage 2 is on the same rank, and may pass on what stage 1 received.
    const std::string vee = "schedule { kind: ZB_V }";
    CHECK(reusing(vee, 4, "") == "ok");
    for (const char* user : {"1W0", "2W0", "wait 2SEND_F0"}) {
      CHECK(reusing(vee, 4, user) == "bad-dataflow");
    }
  }

  TEST_CASE("the peak fits") {
    const auto with = [](const std::string& cluster, const std::string& rest) {
      const LayerCost cost{.held = 1000, .held_for_weight = 400, .parameters = 50'000};
      return Check(Chain({cost, cost}, Setup(2, 8, cluster) + rest));
    };
    CHECK(Codes(with("", "schedule { activation_limit_bytes: 2000 }")) == "ok");
    CHECK(Codes(with("", "schedule { activation_limit_bytes: 1999 }")) == "out-of-memory");
    CHECK(Codes(with("", "schedule { kind: GPIPE activation_limit_bytes: 7999 }")) ==
          "out-of-memory");
    const int64_t needed = WitnessOf(with("memory_bytes: 1", "").all()[0], "needed_bytes");
    CHECK(needed > 52'000 + 512);
    CHECK(Codes(with(fmt::format("memory_bytes: {}", needed), "")) == "ok");
    CHECK(Codes(with(fmt::format("memory_bytes: {}", needed - 1), "")) == "out-of-memory");
  }

  TEST_CASE("evaluation's memory scales with its rows") {
    const auto with = [](int rows) {
      return Codes(Check(Chain(
          {{.held = 1000}},
          fmt::format(
              R"(cluster {{ nodes: 1 devices_per_node: 1 }} batch {{ micro: 2 accumulation: 4 eval_micro: {} }}
        eval_set {{}} schedule {{ activation_limit_bytes: 3000 }})",
              rows))));
    };
    CHECK(with(6) == "ok");
    CHECK(with(7) == "out-of-memory");
  }

  TEST_CASE("a recomputed layer holds only its input") {
    const auto peak = [](bool recompute) {
      ModelFile file =
          ParseModel(Chain({{.held = 0, .held_for_weight = 0}, {.held = 10'000}},
                           Setup(1, 8) + "schedule { kind: GPIPE activation_limit_bytes: 1 }"));
      file.model.mutable_layers(1)->set_recompute(recompute);
      return WitnessOf(Verify(CompileOrThrow(file)).diagnostics.all()[0], "needed_bytes");
    };
    CHECK(peak(false) == 8 * 10'000);
    CHECK(peak(true) == 7 * 512 + 10'000);
  }
}

}  // namespace
}  // namespace ppc::test
