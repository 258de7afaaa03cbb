#include "tensor_watch.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace ppc::nccl_double {
namespace {

class DeviceList {
 public:
  void Add(const std::shared_ptr<Device>& device) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(devices_, [](const auto& weak) { return weak.expired(); });
    devices_.push_back(device);
  }

  std::vector<std::shared_ptr<Device>> Live() {
    const std::scoped_lock lock(mutex_);
    std::vector<std::shared_ptr<Device>> live;
    for (const auto& weak : devices_) {
      if (auto device = weak.lock()) live.push_back(std::move(device));
    }
    return live;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Device>> devices_;
};

DeviceList& AllDevices() {
  static auto* devices = new DeviceList;  // Tensors may outlive every static.
  return *devices;
}

thread_local DeviceList this_threads_devices;

// Keeps each block's size in front of it.
class WatchingAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* block = static_cast<std::byte*>(c10::alloc_cpu(kHeader + bytes));
    std::memcpy(block, &bytes, sizeof(bytes));
    return {block + kHeader, block + kHeader, &Free, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kHeader = 64;  // LibTorch's alignment

  static void Free(void* data) {
    if (data == nullptr) return;
    std::byte* block = static_cast<std::byte*>(data) - kHeader;
    size_t bytes = 0;
    std::memcpy(&bytes, block, sizeof(bytes));
    const auto allows = [&](const auto& device) { return device->Free(data, bytes); };
    if (std::ranges::all_of(AllDevices().Live(), allows)) return c10::free_cpu(block);
    static auto* in_use = new std::pair<std::mutex, std::vector<void*>>;
    const std::scoped_lock lock(in_use->first);
    in_use->second.push_back(block);
  }
};

// Before main, so that it has made every tensor that a test sends.
[[maybe_unused]] const bool kAllocatorInstalled =
    (c10::SetCPUAllocator(new WatchingAllocator, /*priority=*/1), true);

// What an operator does to its tensors.
struct Effect {
  std::string name;
  bool touches_data = false;
  std::vector<bool> writes_argument;
};

// Whatever these fill or copy, they do through other operators.
bool ReadsOnlyMetadata(std::string_view name) {
  constexpr std::array kPrefixes = {"aten::empty",   "aten::new_",         "aten::is_",
                                    "aten::sym_",    "aten::_unsafe_view", "aten::set_",
                                    "aten::resize_", "aten::unsafe_split"};
  return name.ends_with("_like") ||
         std::ranges::any_of(kPrefixes, [&](const char* start) { return name.starts_with(start); });
}

Effect FindEffect(const c10::OperatorName& name) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchema(name).value();
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  // A composite operator shows in its parts.
  Effect effect{
      .name = name.name,
      .touches_data = !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                      !ReadsOnlyMetadata(name.name) &&
                      std::ranges::none_of(op.schema().returns(), is_view)};
  for (const c10::Argument& argument : op.schema().arguments()) {
    effect.writes_argument.push_back(argument.alias_info() && argument.alias_info()->isWrite());
  }
  return effect;
}

const Effect* EffectOf(const at::RecordFunction& call) {
  const std::optional<c10::OperatorName> name = call.operator_name();
  if (!name) return nullptr;
  static std::mutex mutex;
  static auto* effects = new std::map<std::pair<std::string, std::string>, Effect>;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = effects->try_emplace({name->name, name->overload_name});
  if (is_new) entry->second = FindEffect(*name);
  return entry->second.touches_data ? &entry->second : nullptr;
}

// A strided tensor counts as everything between its first element and its last.
void AddAccesses(const c10::IValue& value, bool writes, std::string_view operation,
                 std::vector<Access>& accesses) {
  if (value.isList()) {
    for (const c10::IValue& member : value.toListRef()) {
      AddAccesses(member, writes, operation, accesses);
    }
  }
  if (!value.isTensor()) return;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage() || tensor.numel() == 0) return;
  int64_t last = 0;
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  accesses.push_back({tensor.const_data_ptr(), (last + 1) * tensor.itemsize(), writes, operation});
}

void Report(const std::vector<Access>& accesses) {
  for (const auto& device : this_threads_devices.Live()) device->Compute(accesses);
}

std::unique_ptr<at::ObserverContext> BeforeOperation(const at::RecordFunction& call) {
  if (const Effect* effect = EffectOf(call)) {
    std::vector<Access> accesses;
    for (size_t i = 0; i < call.inputs().size(); ++i) {
      AddAccesses(call.inputs()[i], effect->writes_argument.at(i), effect->name, accesses);
    }
    Report(accesses);
  }
  return nullptr;
}

void AfterOperation(const at::RecordFunction& call, at::ObserverContext*) {
  if (const Effect* effect = EffectOf(call)) {
    std::vector<Access> accesses;
    for (const c10::IValue& result : call.outputs()) {
      AddAccesses(result, /*writes=*/true, effect->name, accesses);
    }
    Report(accesses);
  }
}

}  // namespace

void WatchTensors(const std::shared_ptr<Device>& device) {
  AllDevices().Add(device);
  this_threads_devices.Add(device);
  [[maybe_unused]] thread_local const at::CallbackHandle kCallback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(BeforeOperation, AfterOperation)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace ppc::nccl_double
