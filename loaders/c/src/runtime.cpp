#include "runtime.h"

#include "errors.h"

namespace trainexport::ort {
namespace {

// The models need 1.22. Asking for no more lets the library load beside any runtime from there on.
constexpr uint32_t kApiVersion = 22;
constexpr int kFatalOnly = 4;  // the runtime's own log would repeat the errors that it returns

const OrtApi& api() {
  static const OrtApi* const found = OrtGetApiBase()->GetApi(kApiVersion);
  if (!found) {
    const std::string version = OrtGetApiBase()->GetVersionString();
    throw Error(TRAINEXPORT_SYSTEM_ERROR, "Expected ONNX Runtime 1.22 or later, and found " + version + ".");
  }
  return *found;
}

void check(OrtStatus* status) {
  if (!status) return;
  const std::unique_ptr<OrtStatus, decltype(api().ReleaseStatus)> owned(status, api().ReleaseStatus);
  const std::string message = api().GetErrorMessage(status);
  throw Failure(message.substr(0, message.find('\n')).substr(0, 400));
}

// What a function of the API makes, whose last argument gets the result.
template <typename T, typename Function, typename... Arguments>
Owned<T> make(Function function, Arguments... arguments) {
  T* made = nullptr;
  check(function(arguments..., &made));
  return Owned<T>(made);
}

Type type_in(const OrtTensorTypeAndShapeInfo* info) {
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  size_t rank = 0;
  if (info) check(api().GetTensorElementType(info, &element));
  const Dtype* dtype = dtype_in_onnx(element);
  if (!dtype) throw Failure("a value is not a tensor of a known dtype");
  check(api().GetDimensionsCount(info, &rank));
  Shape shape(rank);
  check(api().GetDimensions(info, shape.data(), rank));
  return {dtype, std::move(shape)};
}

// The three functions are those for inputs, or those for outputs.
std::map<std::string, Type> port_types(const OrtSession* session, decltype(OrtApi::SessionGetInputCount) get_count,
                                       decltype(OrtApi::SessionGetInputName) get_name,
                                       decltype(OrtApi::SessionGetInputTypeInfo) get_type) {
  OrtAllocator* allocator = nullptr;
  size_t count = 0;
  check(api().GetAllocatorWithDefaultOptions(&allocator));
  check(get_count(session, &count));
  const auto give_back = [&](char* text) { allocator->Free(allocator, text); };
  std::map<std::string, Type> types;
  for (size_t at = 0; at < count; ++at) {
    char* text = nullptr;
    check(get_name(session, at, allocator, &text));
    const std::unique_ptr<char, decltype(give_back)> name(text, give_back);
    const Owned<OrtTypeInfo> type = make<OrtTypeInfo>(get_type, session, at);
    const OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api().CastTypeInfoToTensorInfo(type.get(), &info));
    types.emplace(name.get(), type_in(info));
  }
  return types;
}

}  // namespace

void Release::operator()(OrtEnv* owned) const { api().ReleaseEnv(owned); }
void Release::operator()(OrtMemoryInfo* owned) const { api().ReleaseMemoryInfo(owned); }
void Release::operator()(OrtSession* owned) const { api().ReleaseSession(owned); }
void Release::operator()(OrtSessionOptions* owned) const { api().ReleaseSessionOptions(owned); }
void Release::operator()(OrtTensorTypeAndShapeInfo* owned) const { api().ReleaseTensorTypeAndShapeInfo(owned); }
void Release::operator()(OrtTypeInfo* owned) const { api().ReleaseTypeInfo(owned); }
void Release::operator()(OrtValue* owned) const { api().ReleaseValue(owned); }

Type as_reals(Type type) {
  if (type.dtype->is_complex()) {
    type.dtype = dtype_in_onnx(type.dtype->in_onnx);
    type.shape.push_back(2);
  }
  return type;
}

View view_of(const std::string& name, OrtValue* value) {
  void* data = nullptr;
  check(api().GetTensorMutableData(value, &data));
  return {name, type_in(make<OrtTensorTypeAndShapeInfo>(api().GetTensorTypeAndShape, value).get()), data ? data : ""};
}

Runtime::Runtime()
    : environment_(make<OrtEnv>(api().CreateEnv, ORT_LOGGING_LEVEL_ERROR, "trainexport")),
      memory_(make<OrtMemoryInfo>(api().CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault)) {}

Value Runtime::wrap(const Type& type, const void* data) const {
  const Type reals = as_reals(type);
  return make<OrtValue>(api().CreateTensorWithDataAsOrtValue, memory_.get(), const_cast<void*>(data), reals.bytes(),
                        reals.shape.data(), reals.shape.size(),
                        static_cast<ONNXTensorElementDataType>(reals.dtype->in_onnx));
}

Session::Session(const Runtime& runtime, std::string_view model, const Tuning& tuning) {
  const Owned<OrtSessionOptions> options = make<OrtSessionOptions>(api().CreateSessionOptions);
  check(api().SetSessionLogSeverityLevel(options.get(), kFatalOnly));
  check(api().SetIntraOpNumThreads(options.get(), tuning.threads));
  if (!tuning.keeps_memory) check(api().DisableMemPattern(options.get()));
  session_ =
      make<OrtSession>(api().CreateSessionFromArray, runtime.environment(), model.data(), model.size(), options.get());
}

std::map<std::string, Type> Session::input_types() const {
  return port_types(session_.get(), api().SessionGetInputCount, api().SessionGetInputName,
                    api().SessionGetInputTypeInfo);
}

std::map<std::string, Type> Session::output_types() const {
  return port_types(session_.get(), api().SessionGetOutputCount, api().SessionGetOutputName,
                    api().SessionGetOutputTypeInfo);
}

void Session::run(const std::vector<const char*>& input_names, const std::vector<const OrtValue*>& inputs,
                  const std::vector<const char*>& output_names, std::vector<OrtValue*>& outputs) {
  check(api().Run(session_.get(), nullptr, input_names.data(), inputs.data(), inputs.size(), output_names.data(),
                  outputs.size(), outputs.data()));
}

}  // namespace trainexport::ort
