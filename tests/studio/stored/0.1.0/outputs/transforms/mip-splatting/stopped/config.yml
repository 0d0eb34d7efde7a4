!!python/object:aa_gaussians.studio.config.GaussianTrainerConfig
_target: !!python/name:aa_gaussians.studio.launch.Launcher ''
data: &id001 !!python/object/apply:pathlib.PosixPath
- transforms
experiment_name: transforms
gradient_accumulation_steps: {}
launched_in: !!python/object/apply:pathlib.PosixPath
- /
- home
- user
- scenes
load_checkpoint: null
load_config: null
load_dir: null
load_scheduler: true
load_step: null
log_gradients: false
logging: !!python/object:nerfstudio.configs.base_config.LoggingConfig
  local_writer: !!python/object:nerfstudio.configs.base_config.LocalWriterConfig
    _target: !!python/name:nerfstudio.utils.writer.LocalWriter ''
    enable: false
    max_log_size: 10
    stats_to_track: !!python/tuple
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Train Iter (time)
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Train Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Test PSNR
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Vis Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Test Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - ETA (time)
  max_buffer_size: 20
  profiler: none
  relative_log_dir: !!python/object/apply:pathlib.PosixPath []
  steps_per_log: 50
machine: !!python/object:aa_gaussians.studio.config.AutoMachineConfig
  device_type: auto
  dist_url: auto
  machine_rank: 0
  num_devices: 1
  num_machines: 1
  seed: 42
max_num_iterations: 150
method_name: mip-splatting
mixed_precision: false
optimizers: {}
output_dir: !!python/object/apply:pathlib.PosixPath
- outputs
pipeline: !!python/object:aa_gaussians.studio.pipeline.GaussianPipelineConfig
  _target: !!python/name:aa_gaussians.studio.pipeline.GaussianPipeline ''
  as_published: false
  datamanager: !!python/object:aa_gaussians.studio.datamanager.PhotoDataManagerConfig
    _target: !!python/name:aa_gaussians.studio.datamanager.PhotoDataManager ''
    cache_gigabytes: null
    cache_images: gpu
    cache_images_type: uint8
    camera_res_scale_factor: 1.0
    data: *id001
    dataparser: !!python/object:nerfstudio.data.dataparsers.nerfstudio_dataparser.NerfstudioDataParserConfig
      _target: !!python/name:nerfstudio.data.dataparsers.nerfstudio_dataparser.Nerfstudio ''
      auto_scale_poses: true
      center_method: poses
      data: !!python/object/apply:pathlib.PosixPath []
      depth_unit_scale_factor: 0.001
      downscale_factor: null
      eval_interval: 8
      eval_mode: fraction
      load_3D_points: true
      mask_color: null
      orientation_method: up
      scale_factor: 1.0
      scene_scale: 1.0
      train_split_fraction: 0.9
    eval_downscales: !!python/tuple
    - 1
    - 2
    - 4
    - 8
    eval_image_indices: null
    eval_num_images_to_sample_from: -1
    eval_num_times_to_repeat_images: -1
    fps_reset_every: 0
    hold_out_every: null
    images_on_gpu: false
    masks_on_gpu: false
    max_thread_workers: null
    train_cameras_sampling_seed: 0
    train_cameras_sampling_strategy: random
    train_downscales: !!python/tuple
    - 1
    - 2
  model: !!python/object:aa_gaussians.studio.model.GaussianModelConfig
    _target: !!python/name:aa_gaussians.studio.model.GaussianModel ''
    background_color: auto
    camera_optimizer: !!python/object:nerfstudio.cameras.camera_optimizers.CameraOptimizerConfig
      _target: !!python/name:nerfstudio.cameras.camera_optimizers.CameraOptimizer ''
      mode: SO3xR3
      optimizer: null
      rot_l2_penalty: 0.001
      scheduler: null
      trans_l2_penalty: 0.01
    collider_params: null
    color_corrected_metrics: false
    colour_lr: 0.05
    culling: true
    densify: true
    densify_grad_thresh: null
    enable_collider: false
    eval_num_rays_per_chunk: 0
    evaluate_3d: true
    filter_2d: null
    filter_3d: null
    final_lr_factor: null
    grid_lr: 0.005
    grid_shape: !!python/tuple
    - 2
    - 2
    - 2
    loss_coefficients: null
    max_gauss_ratio: 10.0
    max_gaussians: 100
    means_lr: 0.002
    num_downscales: null
    opacity_decay: null
    opacity_lr: 0.1
    pose_lr: 0.15
    prompt: null
    random_init: false
    render_method: mip
    reset_opacity: false
    resolution_schedule: 3000
    rotation_lr: 0.02
    scale_decay: null
    scale_lr: 0.05
    sh_degree: 3
    sh_lr: null
    sort_per_pixel: true
    split_long_axis: null
    ssim_lambda: 0.2
    stop_split_at: null
    strategy: null
    subpixels: null
    train_subpixels: 1
    use_absgrad: null
    use_bilateral_grid: true
    use_scale_regularization: false
processes: null
project_name: nerfstudio-project
prompt: null
relative_model_dir: !!python/object/apply:pathlib.PosixPath
- nerfstudio_models
save_only_latest_checkpoint: true
show_progress: true
start_paused: false
steps_per_eval_all_images: 10000
steps_per_eval_batch: 0
steps_per_eval_image: 1000
steps_per_save: null
timestamp: stopped
use_grad_scaler: false
viewer: !!python/object:nerfstudio.configs.base_config.ViewerConfig
  camera_frustum_scale: 0.1
  default_composite_depth: true
  image_format: jpeg
  jpeg_quality: 75
  make_share_url: false
  max_num_display_images: 128
  num_rays_per_chunk: 32768
  quit_on_train_completion: true
  relative_log_filename: viewer_log_filename.txt
  websocket_host: 127.0.0.1
  websocket_port: null
  websocket_port_default: 7007
vis: tensorboard
