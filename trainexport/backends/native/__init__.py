"""The native backend: a library compiled by AOTInductor."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from trainexport.artifact.manifest import Manifest
from trainexport.artifact.reader import Artifact
from trainexport.backends.native import machine
from trainexport.backends.protocol import INFERENCE, Backend, DeviceLike, Runner
from trainexport.errors import BuildError


class NativeBackend(Backend):
    """An artifact may hold libraries for the CPU and for CUDA. ``trainexport compile`` adds those of one device."""

    name = "native"
    needs = "torch"
    framework = "pt"
    runs_artifact_code = True
    stage_refusal = "A stage has no single step to compile. It runs on the fx backend."

    def open(self, artifact: Artifact, device: DeviceLike) -> Runner:
        from trainexport.backends.native.runner import NativeRunner

        return NativeRunner(artifact, device)

    def why_not(self, manifest: Manifest, device: str) -> str:
        native, version = machine.compiled_for(manifest, device), machine.torch_version()
        if native is None:
            return f"it has no library for {device}; add one with `trainexport compile`"
        return machine.why_unusable(native, version, native.gpu_capability) if version else ""

    def has_own_code(self, manifest: Manifest, device: str, entry: str, dims: Mapping[str, int]) -> bool:
        native = machine.compiled_for(manifest, device)
        return native is not None and machine.library_for(native, entry, dims) is not None

    def fallbacks(self, manifest: Manifest, device: str) -> dict[str, str]:
        native = machine.compiled_for(manifest, device)
        return machine.fallbacks(native, manifest.entry_points) if native else {}

    def without_code_for(self, manifest: Manifest, device: str, entry: str, dims: Mapping[str, int]) -> Manifest | None:
        native = machine.compiled_for(manifest, device)
        if native is None or (wrong := machine.library_for(native, entry, dims)) is None:
            return None
        libraries = [library for library in native.libraries if library is not wrong]
        if ones := [f"{name} > 1" for name, size in dims.items() if size == 1]:
            libraries.append(replace(wrong, conditions=(*wrong.conditions, *ones)))
        elif entry in INFERENCE:
            manifest = replace(manifest, files={k: file for k, file in manifest.files.items() if k != wrong.file})
        else:
            return None
        narrowed = replace(native, libraries=tuple(libraries))
        return replace(
            manifest, native={k: narrowed if each is native else each for k, each in manifest.native.items()}
        )

    def require_tools(self) -> None:
        if not machine.has_compiler():
            raise BuildError(
                "The native library needs a C++ compiler, and none was found. Install g++ or set CXX. "
                "The fx backend needs none."
            )

    def require_cuda_tools(self) -> None:
        if missing := machine.missing_for_cuda():
            raise BuildError(f"The native library for CUDA needs {', and '.join(missing)}. The fx backend does not.")

    def export_folder(self, device: str) -> str:
        return f"native/{device.partition(':')[0]}/"

    def export(self, artifact: Artifact, device: str, optional: Collection[str]) -> Manifest:
        from trainexport.backends.native.exporter import write_libraries

        return write_libraries(artifact, device, optional, self.export_folder(device))


BACKEND = NativeBackend()
