"""The fields that have no effect in jaxdet, by their names, with the reason."""

_BY_REASON = {
    "it only chooses how TensorFlow computes the same thing": """
        inplace_batchnorm_update use_matmul_gather use_matmul_gather_in_matcher use_static_shapes
        use_static_shapes_for_eval use_static_balanced_label_sampler use_matmul_crop_and_resize
        use_partitioned_nms use_partitioned_nms_in_first_stage use_combined_nms use_cpu_nms
        use_combined_nms_in_first_stage use_hard_nms unpad_groundtruth_tensors resize_masks
        run_fine_tune_checkpoint_dummy_computation change_coordinate_frame""",
    "TensorFlow makes no use of it either": """
        anchorwise_output regularize_depthwise batch_norm_trainable symmetric
        min_num_negative_samples desired_negative_sampling_ratio""",
    "a layer's kind follows from its place": "op",
    "every device takes its share of each batch": """
        sync_replicas replicas_to_aggregate startup_delay_steps eval_master""",
    "the loader has its own threads (data.workers)": """
        batch_queue_capacity num_batch_queue_threads prefetch_queue_capacity num_readers
        num_parallel_batches num_prefetch_batches queue_capacity min_after_dequeue prefetch_size
        read_block_length num_parallel_map_calls""",
    "training shuffles all images, and scoring takes each once, in order": """
        shuffle shuffle_buffer_size filenames_shuffle_buffer_size drop_remainder""",
    "no box of the ground truth is dropped": "max_number_of_boxes",
    "it is for TPUs; model.style.dtype sets the precision": "use_bfloat16",
    "the checkpoint's files tell their format": "fine_tune_checkpoint_version",
    "the records tell their masks' format, and they are read if the model predicts masks": """
        mask_type load_instance_masks eval_instance_masks""",
    "a class goes by its display_name wherever it has one": "use_display_name",
    "checkpoints and scores come by steps (train.keep_every, eval.every)": """
        keep_checkpoint_every_n_hours eval_interval_secs max_evals""",
    "every class always has its own AP": "include_metrics_per_category all_metrics_per_category",
    "it only adds to TensorFlow's outputs or summaries": """
        return_raw_detections_during_predict output_final_box_features summarize_gradients
        output_final_box_rpn_features save_graph retain_original_images include_source_id
        retain_original_image_additional_channels use_dummy_loss_in_eval""",
    "pictures go to TensorBoard, with labels, scores and the ground truth": """
        visualization_export_dir keep_image_id_for_visualization_export skip_scores skip_labels
        visualize_groundtruth_boxes groundtruth_box_visualization_color""",
    "eval --results writes the detections": "export_path",
    "there are no keypoints": "keypoint_flip_permutation keypoint_rot_permutation keypoint_edge",
}
REASONS = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
